#pragma once

#include <compare>
#include <map>

#include "absl/functional/function_ref.h"
#include "kernels/cuda/runtime/resources.h"

namespace caravan::cuda {

using Graph = UniqueHandle<cudaGraphExec_t, cudaGraphExecDestroy>;
using LaunchFunction = absl::FunctionRef<absl::Status()>;

// Captures the work that `launch` enqueues on `stream`, without running it, and uploads the graph.
absl::StatusOr<Graph> CaptureGraph(cudaStream_t stream, LaunchFunction launch);

// Rounds `num_tokens` up to a graph size, which pads a large step by at most an eighth.
int PadTokenCount(int num_tokens);

// The CUDA graphs of one model, each of which replaces a step's hundreds of launches with one.
class GraphCache {
 public:
  // Steps with equal keys must launch the same work.
  struct Key {
    int num_tokens;
    bool has_prefill_tasks = false;
    bool has_adapters = false;

    auto operator<=>(const Key&) const = default;
  };

  explicit GraphCache(cudaStream_t stream) : stream_(stream) {}

  absl::Status AddGraph(Key key, LaunchFunction launch);

  // Has the effect of `launch`. Without a graph for `key`, the first call runs `launch` eagerly,
  // so that the libraries initialize outside a capture. The second call captures `launch`, and
  // calls `after_capture` before the replay.
  absl::Status LaunchStep(Key key, LaunchFunction launch, LaunchFunction after_capture);

 private:
  cudaStream_t stream_;
  std::map<Key, Graph> graphs_;
};

}  // namespace caravan::cuda
