#include "kernels/cuda/runtime/nccl_group.h"

#include <nccl.h>

#include <atomic>
#include <cstdlib>
#include <vector>

#include "base/status.h"
#include "kernels/cuda/runtime/nccl_library.h"

namespace caravan::cuda {
namespace {

class LoadedNcclGroup final : public NcclGroup {
 public:
  explicit LoadedNcclGroup(const NcclLibrary& nccl) : nccl_(nccl) {}

  // ncclCommDestroy would wait for collectives that never finish.
  ~LoadedNcclGroup() override {
    for (ncclComm_t comm : comms_) (has_failed_ ? nccl_.comm_abort : nccl_.comm_destroy)(comm);
  }

  absl::Status CreateCommunicators(int num_ranks) {
    // NCCL's bootstrap and proxy sockets have no authentication, and by default it binds them to an
    // external interface. All ranks are in this process. "=" requires an exact match.
    setenv("NCCL_SOCKET_IFNAME", "=lo", /*replace=*/0);
    std::vector<ncclComm_t> comms(num_ranks);
    RETURN_IF_ERROR(CheckResult(nccl_.comm_init_all(comms.data(), num_ranks, nullptr), nullptr,
                                absl::StrFormat("connecting %d GPUs", num_ranks)));
    comms_ = std::move(comms);
    return absl::OkStatus();
  }

  absl::Status AllReduce(int rank, float* values, size_t num_elements,
                         cudaStream_t stream) override {
    return CheckResult(
        nccl_.all_reduce(values, values, num_elements, ncclFloat32, ncclSum, comms_[rank], stream),
        comms_[rank], "all-reduce");
  }

  absl::Status AllGather(int rank, float* values, size_t num_elements_per_rank,
                         cudaStream_t stream) override {
    return CheckResult(nccl_.all_gather(values + rank * num_elements_per_rank, values,
                                        num_elements_per_rank, ncclFloat32, comms_[rank], stream),
                       comms_[rank], "all-gather");
  }

  absl::Status GetAsyncError(int rank) override {
    ncclResult_t error = ncclSuccess;
    const ncclResult_t result = nccl_.comm_get_async_error(comms_[rank], &error);
    if (result == ncclSuccess && error == ncclInProgress) return absl::OkStatus();
    return CheckResult(result == ncclSuccess ? error : result, comms_[rank], "asynchronous error");
  }

 private:
  absl::Status CheckResult(ncclResult_t result, ncclComm_t comm, absl::string_view operation) {
    if (result == ncclSuccess) return absl::OkStatus();
    has_failed_ = true;
    const absl::string_view detail = nccl_.get_last_error(comm);
    return absl::InternalError(absl::StrCat("NCCL: ", operation, ": ",
                                            nccl_.get_error_string(result),
                                            detail.empty() ? "" : ": ", detail));
  }

  const NcclLibrary nccl_;
  std::vector<ncclComm_t> comms_;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<NcclGroup>> NcclGroup::ConnectRanks(int num_ranks) {
  ASSIGN_OR_RETURN(const NcclLibrary nccl, LoadNcclLibrary());
  auto group = std::make_unique<LoadedNcclGroup>(nccl);
  RETURN_IF_ERROR(group->CreateCommunicators(num_ranks));
  return group;
}

}  // namespace caravan::cuda
