// NCCL on the emulated GPUs. A stream that reaches a collective runs the other ranks' streams up to
// the same collective.

#include <algorithm>
#include <atomic>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/cuda/runtime/nccl_library.h"
#include "tests/support/cuda_emulation/emulation.h"

namespace caravan::emulation {
namespace {

struct CollectiveCall {
  bool is_all_gather;
  const float* source;
  float* destination;
  size_t num_elements;
};

struct RankState {
  cudaStream_t stream = nullptr;  // The stream of the rank's last call.
  std::optional<CollectiveCall> pending_call;
};

struct RankGroup {
  std::vector<RankState> ranks;
  std::atomic<bool> has_async_error = false;
};

void RunCollective(std::vector<RankState>& ranks) {
  const CollectiveCall first_call = *ranks.front().pending_call;
  std::vector<float> result(first_call.is_all_gather ? 0 : first_call.num_elements);
  for (const RankState& rank : ranks) {
    const CollectiveCall call = *rank.pending_call;
    if (call.is_all_gather != first_call.is_all_gather ||
        call.num_elements != first_call.num_elements) {
      return RaiseFault(absl::StrFormat(
          "NCCL: a rank has is_all_gather=%d and num_elements=%d, but rank 0 has %d and %d",
          call.is_all_gather, call.num_elements, first_call.is_all_gather,
          first_call.num_elements));
    }
    if (call.is_all_gather) {
      result.insert(result.end(), call.source, call.source + call.num_elements);
    } else {
      std::transform(result.begin(), result.end(), call.source, result.begin(), std::plus());
    }
  }
  if (IsCorrupted("collective")) {
    for (float& value : result) value *= kCorruptionFactor;
  }
  for (RankState& rank : ranks) {
    std::ranges::copy(result, std::exchange(rank.pending_call, {})->destination);
  }
}

void JoinCollective(RankGroup& group, int rank_index, const CollectiveCall& call) {
  if (IsTriggerFilePresent("CARAVAN_EMULATED_NCCL_ERROR_FILE")) {
    group.has_async_error = true;
    return SetStreamsHung(true);
  }
  std::vector<RankState>& ranks = group.ranks;
  ranks[rank_index].pending_call = call;
  const auto missing_rank =
      std::ranges::find_if(ranks, [](const RankState& rank) { return !rank.pending_call; });
  if (missing_rank == ranks.end()) return RunCollective(ranks);
  while (ranks[rank_index].pending_call && !HasFaulted() && !group.has_async_error) {
    if (!RunNextOperation(missing_rank->stream)) {
      RaiseFault(absl::StrFormat("NCCL: rank %d did not call the collective",
                                 missing_rank - ranks.begin()));
    }
  }
}

}  // namespace
}  // namespace caravan::emulation

using namespace caravan::emulation;  // NOLINT(google-build-using-namespace): a global C API.

struct EmulatedComm {
  ncclResult_t EnqueueCall(const CollectiveCall& call, cudaStream_t stream) const {
    const size_t num_bytes = call.num_elements * sizeof(float);
    int device = 0;
    cudaGetDevice(&device);
    if (device != rank_index || !IsDeviceMemory(call.source, num_bytes) ||
        !IsDeviceMemory(call.destination,
                        num_bytes * (call.is_all_gather ? group->ranks.size() : 1))) {
      return ncclInvalidArgument;
    }
    group->ranks[rank_index].stream = stream;
    const auto join_collective = [*this, call] { JoinCollective(*group, rank_index, call); };
    return EnqueueOperation(stream, join_collective) == cudaSuccess ? ncclSuccess
                                                                    : ncclUnhandledCudaError;
  }

  std::shared_ptr<RankGroup> group;
  int rank_index;
};

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr const char* kMessages[] = {"no error", "unhandled cuda error", "unhandled system error",
                                       "invalid argument", "in progress"};
  return kMessages[result];
}

const char* ncclGetLastError(ncclComm_t comm) {
  if (HasFaulted()) return cudaGetErrorString(cudaErrorLaunchFailure);
  return comm != nullptr && comm->group->has_async_error ? "an injected link failure" : "";
}

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int num_ranks, const int* /*devices*/) {
  const auto group = std::make_shared<RankGroup>(std::vector<RankState>(num_ranks));
  for (int i = 0; i < num_ranks; ++i) comms[i] = new EmulatedComm{group, i};
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = comm->group->has_async_error ? ncclSystemError : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  SetStreamsHung(false);
  return ncclCommDestroy(comm);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* source, void* destination, size_t num_elements,
                           ncclDataType_t /*type*/, ncclRedOp_t /*operation*/, ncclComm_t comm,
                           cudaStream_t stream) {
  return comm->EnqueueCall(
      {false, static_cast<const float*>(source), static_cast<float*>(destination), num_elements},
      stream);
}

ncclResult_t ncclAllGather(const void* source, void* destination, size_t num_elements_per_rank,
                           ncclDataType_t /*type*/, ncclComm_t comm, cudaStream_t stream) {
  return comm->EnqueueCall({true, static_cast<const float*>(source),
                            static_cast<float*>(destination), num_elements_per_rank},
                           stream);
}

absl::StatusOr<caravan::cuda::NcclLibrary> caravan::cuda::LoadNcclLibrary() {
  return NcclLibrary{ncclGetErrorString, ncclGetLastError, ncclCommInitAll, ncclCommGetAsyncError,
                     ncclCommAbort,      ncclCommDestroy,  ncclAllReduce,   ncclAllGather};
}
