#include "server/engine/memory_plan.h"

#include <algorithm>
#include <limits>

#include "base/status.h"
#include "base/system_limits.h"

namespace caravan {
namespace {

// `pool_name` is for error messages.
absl::StatusOr<int> ComputeBlockCount(absl::string_view pool_name, int64_t pool_bytes,
                                      int64_t block_bytes, int64_t available_bytes) {
  constexpr double kBytesPerMiB = 1 << 20;
  if (pool_bytes > available_bytes) {
    return InvalidArgument("%s would take %.0f MiB, but only %.0f MiB are available", pool_name,
                           pool_bytes / kBytesPerMiB, available_bytes / kBytesPerMiB);
  }
  if (pool_bytes < block_bytes) {
    return InvalidArgument("%s would have %d bytes, but one block takes %d", pool_name, pool_bytes,
                           block_bytes);
  }
  return std::min<int64_t>(pool_bytes / block_bytes, 1 << 30);
}

}  // namespace

absl::Status CheckWeightsFit(int64_t weight_bytes, ShardedModel& model) {
  ASSIGN_OR_RETURN(const int64_t available_bytes, model.GetAvailableBytes());
  if (weight_bytes <= available_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the model's weights take %d MiB, but only %d MiB are available on %s; choose "
      "a smaller model, or another `device`, `weight_dtype` or `tensor_parallel_size`",
      weight_bytes >> 20, available_bytes >> 20, model.GetDescription()));
}

absl::StatusOr<int> ComputeDeviceBlockCount(const EngineOptions& options,
                                            double default_memory_fraction, int64_t block_bytes,
                                            int64_t available_bytes) {
  const double fraction = options.kv_cache_memory_fraction.value_or(default_memory_fraction);
  const int64_t pool_bytes = options.num_kv_cache_blocks
                                 ? *options.num_kv_cache_blocks * block_bytes
                                 : options.kv_cache_bytes.value_or(fraction * available_bytes);
  ASSIGN_OR_RETURN(const int num_blocks,
                   ComputeBlockCount("the KV pool", pool_bytes, block_bytes, available_bytes));
  // A slot index must fit in an int.
  return std::min(num_blocks, std::numeric_limits<int>::max() / options.tokens_per_block);
}

absl::StatusOr<int> ComputeHostBlockCount(int64_t host_cache_bytes, int64_t block_bytes) {
  if (host_cache_bytes == 0) return 0;
  ASSIGN_OR_RETURN(const int64_t available_bytes, GetAvailableMemoryBytes());
  return ComputeBlockCount("`host_cache_bytes`", host_cache_bytes, block_bytes, available_bytes);
}

}  // namespace caravan
