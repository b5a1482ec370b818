#include "kernels/cuda/runtime/graph_cache.h"

#include <algorithm>
#include <bit>

#include "base/numbers.h"

namespace caravan::cuda {

absl::StatusOr<Graph> CaptureGraph(cudaStream_t stream, LaunchFunction launch) {
  constexpr char kOperation[] = "capturing a graph";
  RETURN_IF_ERROR(
      CheckCuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), kOperation));
  absl::Status status = launch();
  cudaGraph_t captured_graph = nullptr;
  status.Update(CheckCuda(cudaStreamEndCapture(stream, &captured_graph), kOperation));
  const UniqueHandle<cudaGraph_t, cudaGraphDestroy> graph_owner(captured_graph);
  RETURN_IF_ERROR(status);

  cudaGraphExec_t executable = nullptr;
  RETURN_IF_ERROR(
      CheckCuda(cudaGraphInstantiateWithFlags(&executable, captured_graph, 0), kOperation));
  Graph graph(executable);
  RETURN_IF_ERROR(CheckCuda(cudaGraphUpload(executable, stream), kOperation));
  return graph;
}

int PadTokenCount(int num_tokens) {
  const unsigned token_count = num_tokens;
  return token_count <= 8 ? std::bit_ceil(token_count)
                          : RoundUp(num_tokens, std::max(8U, std::bit_floor(token_count) / 8));
}

absl::Status GraphCache::AddGraph(Key key, LaunchFunction launch) {
  ASSIGN_OR_RETURN(graphs_[key], CaptureGraph(stream_, launch));
  return absl::OkStatus();
}

absl::Status GraphCache::LaunchStep(Key key, LaunchFunction launch, LaunchFunction after_capture) {
  const auto [entry, is_new] = graphs_.try_emplace(key);
  if (is_new) return launch();
  if (entry->second == nullptr) {
    RETURN_IF_ERROR(AddGraph(key, launch));
    RETURN_IF_ERROR(after_capture());
  }
  return CheckCuda(cudaGraphLaunch(entry->second.get(), stream_), "launching a graph");
}

}  // namespace caravan::cuda
