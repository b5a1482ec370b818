#include "kernels/cuda/runtime/nccl_library.h"

#include <dlfcn.h>

#include "absl/strings/str_cat.h"

namespace caravan::cuda {

absl::StatusOr<NcclLibrary> LoadNcclLibrary() {
  void* const library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  const auto load_symbol = [&]<typename Function>(const char* name, Function*& function) {
    return (function = reinterpret_cast<Function*>(dlsym(library, name))) != nullptr;
  };
  NcclLibrary nccl{};
  if (library != nullptr && load_symbol("ncclGetErrorString", nccl.get_error_string) &&
      load_symbol("ncclGetLastError", nccl.get_last_error) &&
      load_symbol("ncclCommInitAll", nccl.comm_init_all) &&
      load_symbol("ncclCommGetAsyncError", nccl.comm_get_async_error) &&
      load_symbol("ncclCommAbort", nccl.comm_abort) &&
      load_symbol("ncclCommDestroy", nccl.comm_destroy) &&
      load_symbol("ncclAllReduce", nccl.all_reduce) &&
      load_symbol("ncclAllGather", nccl.all_gather)) {
    return nccl;
  }
  return absl::FailedPreconditionError(absl::StrCat("several GPUs need NCCL: ", dlerror()));
}

}  // namespace caravan::cuda
