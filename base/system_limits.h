#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "absl/status/statusor.h"

namespace caravan {

// These functions read /proc and /sys under `root`. CountUsableCores and GetAvailableMemoryBytes
// apply the limits of the process's cgroup (v1 or v2) and of its ancestors.

// Returns the number of physical cores that this process may run on. SMT siblings count as one
// core, because they share the vector units.
int CountUsableCores(const std::filesystem::path& root = "/");

// Returns the number of bytes that this process can allocate without swapping or an OOM kill.
absl::StatusOr<int64_t> GetAvailableMemoryBytes(const std::filesystem::path& root = "/");

// Returns the number of bytes that this process can still map under RLIMIT_AS and RLIMIT_DATA, or
// nullopt if neither is set.
std::optional<int64_t> GetAvailableAddressSpaceBytes(const std::filesystem::path& root = "/");

}  // namespace caravan
