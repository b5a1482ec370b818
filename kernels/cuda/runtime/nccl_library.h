#pragma once

#include <nccl.h>

#include "absl/status/statusor.h"

namespace caravan::cuda {

// NCCL is loaded at run time, so that serving on one GPU does not need it.
struct NcclLibrary {
  decltype(&ncclGetErrorString) get_error_string;
  decltype(&ncclGetLastError) get_last_error;
  decltype(&ncclCommInitAll) comm_init_all;
  decltype(&ncclCommGetAsyncError) comm_get_async_error;
  decltype(&ncclCommAbort) comm_abort;
  decltype(&ncclCommDestroy) comm_destroy;
  decltype(&ncclAllReduce) all_reduce;
  decltype(&ncclAllGather) all_gather;
};

// nccl_library.cc defines LoadNcclLibrary for GPUs. The tests' emulation has a separate definition.
absl::StatusOr<NcclLibrary> LoadNcclLibrary();

}  // namespace caravan::cuda
