#include "kernels/cuda/gemm/autotuner.h"

#include <algorithm>
#include <limits>
#include <map>
#include <vector>

#include "base/clock.h"
#include "kernels/cuda/runtime/graph_cache.h"

namespace caravan::cuda {
namespace {

// A measurement has about this many multiply-adds, counting at least kMemoryBoundRows rows: about
// 200 microseconds on an H100.
constexpr int64_t kMultiplyAddsPerMeasurement = int64_t{1} << 35;
constexpr int kMemoryBoundRows = 128;
constexpr int kMaxLaunchesPerMeasurement = 16;
constexpr int kNumReplays = 2;

// A later candidate must be faster by kMinSpeedup, which exceeds the measurement noise.
constexpr float kMinSpeedup = 1.02F;
// Above this slowdown, larger buckets skip the skinny GEMM, whose slowdown grows with the row
// count.
constexpr float kMaxSkinnySlowdown = 1.5F;

// Without split-K, cuBLASLt's heuristics for fewer rows take up to 4 times as long on an H100.
constexpr int kMinDeterministicHeuristicRows = 64;
// The comparison of two algorithms reads evenly spaced output rows, up to about kMaxComparedBytes.
constexpr size_t kMaxComparedBytes = 256 << 10;

// In deterministic mode, a matrix with fewer weights keeps kReferenceChoice. Below 2^17 weights,
// a GEMM's latency is that of its launch. A gated or FP8 GEMM rounds to bf16, which hides a
// different summation order in all but about one output in a thousand, so its comparison needs many
// outputs.
bool IsTunableDeterministically(const GemmShape& shape) {
  const bool rounds_to_bf16 = shape.epilogue == Epilogue::kSwiGlu || shape.uses_fp8_activations;
  const int min_weights = rounds_to_bf16 ? 1 << 23 : 1 << 17;
  return int64_t{shape.num_outputs} * shape.num_inputs >= min_weights;
}

struct ShapeState {
  std::vector<GemmArgs> calls;  // One per layer. The first call has the most rows.
  size_t num_launches = 0;
  bool should_try_skinny = true;
};

class Autotuner {
 public:
  Autotuner(cudaStream_t stream, absl::Time deadline, GemmDispatcher& dispatcher)
      : stream_(stream), deadline_(deadline), dispatcher_(dispatcher) {}

  absl::Status CreateEvents() {
    ASSIGN_OR_RETURN(start_event_, CreateEvent(cudaEventDefault));
    ASSIGN_OR_RETURN(end_event_, CreateEvent(cudaEventDefault));
    return absl::OkStatus();
  }

  // A case that the deadline interrupts keeps the dispatcher's default.
  absl::Status TuneCase(ShapeState& shape, int bucket, AutotuneSummary& summary) {
    const int num_rows = std::min(bucket, shape.calls.front().input.num_rows);
    GemmAlgorithm best_algorithm;
    float best_ms = std::numeric_limits<float>::infinity();
    float skinny_ms = best_ms;
    for (const GemmAlgorithm candidate : ListCandidates(shape, num_rows)) {
      if (GetMonotonicTime() >= deadline_) return absl::OkStatus();
      ASSIGN_OR_RETURN(float latency_ms, MeasureLatencyMs(shape, num_rows, candidate));
      if (bucket == kSkinnyGemmRows) {  // This bucket also covers a batch size of 1.
        ASSIGN_OR_RETURN(const float single_row_ms, MeasureLatencyMs(shape, 1, candidate));
        latency_ms += single_row_ms;
      }
      if (!candidate) skinny_ms = latency_ms;
      if (latency_ms * kMinSpeedup >= best_ms) continue;
      if (dispatcher_.deterministic() && candidate != kReferenceChoice) {
        ASSIGN_OR_RETURN(const auto expected, ComputeOutputRows(shape, num_rows, kReferenceChoice));
        ASSIGN_OR_RETURN(const auto actual, ComputeOutputRows(shape, num_rows, candidate));
        if (actual != expected) continue;
      }
      best_algorithm = candidate;
      best_ms = latency_ms;
    }
    shape.should_try_skinny = skinny_ms <= kMaxSkinnySlowdown * best_ms;
    dispatcher_.SetAlgorithm(GemmShape(shape.calls.front()), bucket, best_algorithm);
    ++summary.num_measured_cases;
    summary.num_skinny_cases += best_algorithm ? 0 : 1;
    return absl::OkStatus();
  }

 private:
  std::vector<GemmAlgorithm> ListCandidates(const ShapeState& shape, int num_rows) const {
    std::vector<GemmAlgorithm> candidates;
    if (dispatcher_.deterministic()) {
      candidates.emplace_back(kReferenceChoice);
      num_rows = std::max(num_rows, kMinDeterministicHeuristicRows);
    } else if (shape.should_try_skinny) {
      candidates.emplace_back(std::nullopt);
    }
    for (int heuristic_index = 0; heuristic_index < CublasLtGemm::kNumHeuristics;
         ++heuristic_index) {
      candidates.emplace_back(HeuristicChoice{num_rows, heuristic_index});
    }
    return candidates;
  }

  // Runs the shape's first call on a zeroed output, and returns the bytes of evenly spaced output
  // rows.
  absl::StatusOr<std::vector<std::byte>> ComputeOutputRows(const ShapeState& shape, int num_rows,
                                                           GemmAlgorithm algorithm) {
    constexpr char kOperation[] = "comparing GEMM algorithms";
    GemmArgs args = shape.calls.front();
    args.input = args.input.Slice(num_rows);
    args.has_fp8_input = false;  // A gated GEMM overwrites the FP8 buffer with its output.
    const size_t stride_bytes =
        args.output_stride * (args.epilogue == Epilogue::kSwiGlu ? sizeof(Bf16) : sizeof(float));
    RETURN_IF_ERROR(
        CheckCuda(cudaMemsetAsync(args.output, 0, num_rows * stride_bytes, stream_), kOperation));
    RETURN_IF_ERROR(dispatcher_.RunGemm(args, algorithm));
    RETURN_IF_ERROR(CheckCuda(cudaStreamSynchronize(stream_), kOperation));

    const size_t num_read_rows = std::clamp<size_t>(kMaxComparedBytes / stride_bytes, 1, num_rows);
    std::vector<std::byte> rows(num_read_rows * stride_bytes);
    RETURN_IF_ERROR(CheckCuda(cudaMemcpy2D(rows.data(), stride_bytes, args.output,
                                           num_rows / num_read_rows * stride_bytes, stride_bytes,
                                           num_read_rows, cudaMemcpyDeviceToHost),
                              kOperation));
    return rows;
  }

  // Times a graph, since launches from the host would take longer than small GEMMs. The launches
  // rotate through the layers' weights, so that they miss the L2 cache as they do in a step.
  absl::StatusOr<float> MeasureLatencyMs(ShapeState& shape, int num_rows, GemmAlgorithm algorithm) {
    GemmArgs args = shape.calls.front();
    args.input = args.input.Slice(num_rows);
    // A small step does not fuse the quantization of its input, although the traced step did.
    args.has_fp8_input &= dispatcher_.GetFusedFp8Buffer(args.input).scales != nullptr;
    const auto launch_gemm = [&] {
      args.weights = shape.calls[shape.num_launches++ % shape.calls.size()].weights;
      return dispatcher_.RunGemm(args, algorithm);
    };
    const int64_t num_multiply_adds = int64_t{args.weights.num_outputs} * args.weights.num_inputs *
                                      std::max(num_rows, kMemoryBoundRows);
    const int num_launches = std::clamp<int64_t>(kMultiplyAddsPerMeasurement / num_multiply_adds, 1,
                                                 kMaxLaunchesPerMeasurement);
    RETURN_IF_ERROR(launch_gemm());  // Loads the kernel outside the capture.
    ASSIGN_OR_RETURN(const Graph graph, CaptureGraph(stream_, [&] {
                       absl::Status status;
                       for (int i = 0; i < num_launches; ++i) status.Update(launch_gemm());
                       return status;
                     }));

    constexpr char kOperation[] = "timing a GEMM";
    float min_ms = std::numeric_limits<float>::infinity();
    for (int replay = 0; replay < kNumReplays; ++replay) {
      RETURN_IF_ERROR(CheckCuda(cudaEventRecord(start_event_.get(), stream_), kOperation));
      RETURN_IF_ERROR(CheckCuda(cudaGraphLaunch(graph.get(), stream_), kOperation));
      RETURN_IF_ERROR(CheckCuda(cudaEventRecord(end_event_.get(), stream_), kOperation));
      RETURN_IF_ERROR(CheckCuda(cudaEventSynchronize(end_event_.get()), kOperation));
      float latency_ms = 0;
      RETURN_IF_ERROR(CheckCuda(
          cudaEventElapsedTime(&latency_ms, start_event_.get(), end_event_.get()), kOperation));
      min_ms = std::min(min_ms, latency_ms);
    }
    return min_ms;
  }

  cudaStream_t stream_;
  const absl::Time deadline_;
  GemmDispatcher& dispatcher_;
  Event start_event_;
  Event end_event_;
};

}  // namespace

absl::StatusOr<AutotuneSummary> AutotuneGemms(cudaStream_t stream, std::span<const GemmArgs> calls,
                                              absl::Duration time_limit,
                                              GemmDispatcher& dispatcher) {
  std::map<GemmShape, ShapeState> shapes;
  int max_num_rows = 0;
  for (const GemmArgs& call : calls) {
    if (dispatcher.deterministic() && !IsTunableDeterministically(GemmShape(call))) continue;
    shapes[GemmShape(call)].calls.push_back(call);
    max_num_rows = std::max(max_num_rows, call.input.num_rows);
  }

  Autotuner autotuner(stream, GetMonotonicTime() + time_limit, dispatcher);
  RETURN_IF_ERROR(autotuner.CreateEvents());
  AutotuneSummary summary;
  for (int min_num_rows = 1; min_num_rows <= max_num_rows;
       min_num_rows = GemmDispatcher::GetBucket(min_num_rows) + 1) {
    for (auto& [shape, state] : shapes) {
      if (min_num_rows > state.calls.front().input.num_rows) continue;
      ++summary.num_cases;
      RETURN_IF_ERROR(autotuner.TuneCase(state, GemmDispatcher::GetBucket(min_num_rows), summary));
    }
  }
  return summary;
}

}  // namespace caravan::cuda
