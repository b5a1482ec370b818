#include "kernels/cuda/runtime/module_loader.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "base/status.h"

namespace caravan {
namespace {

namespace fs = std::filesystem;

constexpr char kModuleFile[] = "libcaravan_cuda.so";

// The module would also detect a missing driver, but loading cuBLASLt takes 200 MB.
absl::Status CheckDriver() {
  if (dlopen("libcuda.so.1", RTLD_LAZY) != nullptr) return absl::OkStatus();
  const std::string message = absl::StrCat("there is no NVIDIA driver: ", dlerror());
  // A container may have the device files without the driver's libraries.
  std::error_code error;
  return fs::exists("/dev/nvidiactl", error) ? absl::UnavailableError(message)
                                             : absl::NotFoundError(message);
}

absl::StatusOr<fs::path> FindModule() {
  if (const char* const path = std::getenv("CARAVAN_CUDA_MODULE")) return path;
  RETURN_IF_ERROR(CheckDriver());
  std::error_code error;
  const fs::path program_directory = fs::read_symlink("/proc/self/exe", error).parent_path();
  const fs::path library_directory = program_directory.parent_path() / "lib/caravan";
  for (const fs::path& directory : {program_directory, library_directory}) {
    if (!program_directory.empty() && fs::exists(directory / kModuleFile, error)) {
      return directory / kModuleFile;
    }
  }
  return absl::UnavailableError(
      absl::StrFormat("there is no %s in %s or %s; it is built only where nvcc is found",
                      kModuleFile, program_directory.string(), library_directory.string()));
}

}  // namespace

absl::StatusOr<DeviceSet> LoadGpus(const CudaOptions& options) {
  ASSIGN_OR_RETURN(const fs::path path, FindModule());
  // `module` is never closed, because it contains the devices' code.
  void* const module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const symbol = module == nullptr ? nullptr : dlsym(module, "caravan_find_gpus");
  if (symbol == nullptr) {
    return absl::UnavailableError(absl::StrCat("cannot load the CUDA module: ", dlerror()));
  }
  return (*static_cast<decltype(&FindGpus)*>(symbol))(options);
}

}  // namespace caravan
