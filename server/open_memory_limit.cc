#include "server/open_memory_limit.h"

#include <algorithm>
#include <optional>

#include "base/status.h"
#include "base/system_limits.h"

namespace caravan {
namespace {

// The stacks and malloc arenas of the threads that the server starts.
constexpr int64_t kThreadAddressSpaceBytes = int64_t{512} << 20;

// Ensures that requests are admitted even if the KV pool uses all the available memory.
constexpr int64_t kMinTotalOpenBytes = int64_t{64} << 20;

}  // namespace

absl::StatusOr<int64_t> ComputeDefaultTotalOpenBytes(const LoadedModel& model) {
  // A CPU device subtracts the KV blocks and activations that it has not yet written.
  const bool is_gpu = model.sharded_model->GetMemoryUsage().gpu_bytes > 0;
  ASSIGN_OR_RETURN(int64_t available_bytes,
                   is_gpu ? GetAvailableMemoryBytes() : model.sharded_model->GetAvailableBytes());
  if (!is_gpu) available_bytes -= model.adapters->GetFreeBytes();
  if (const std::optional<int64_t> address_space_bytes = GetAvailableAddressSpaceBytes()) {
    available_bytes = std::min(available_bytes, *address_space_bytes - kThreadAddressSpaceBytes);
  }
  return std::max(available_bytes / 2, kMinTotalOpenBytes);
}

}  // namespace caravan
