// Behavior specific to tensor parallelism. The other integration tests also run with two shards.

#include "server/engine/loaded_model.h"
#include "tests/integration/test_options.h"

namespace caravan {
namespace {

EngineOptions MakeShardedOptions(int num_shards, int num_threads = 8) {
  return {.model = GetTinyModelDirectory(),
          .device = DeviceType::kCpu,
          .num_threads = num_threads,
          .tensor_parallel_size = num_shards,
          .kv_cache_bytes = 1 << 20};
}

TEST(ShardsTest, InvalidShardCountErrorListsTheValidCounts) {
  EXPECT_ERROR(LoadModel(MakeShardedOptions(3)), kInvalidArgument,
               "is 3, but the valid sizes are 1, 2, 4: the model has 4");
  EXPECT_ERROR(LoadModel(MakeShardedOptions(8)), kInvalidArgument, "the valid sizes are 1, 2, 4:");
  EXPECT_ERROR(
      LoadModel(MakeShardedOptions(4, 3)), kInvalidArgument,
      "are 1, 2: the model has 4 heads and 2 KV heads, and the machine has `num_threads` 3");
}

TEST(ShardsTest, BlockCountDropsOnlyWhenKvHeadsAreReplicated) {
  const auto count_blocks = [](int num_shards) {
    return LoadModel(MakeShardedOptions(num_shards))
        .value()
        .scheduler_options.cache.num_device_blocks;
  };
  const int num_unsharded_blocks = count_blocks(1);
  // The quantization scales take some memory.
  EXPECT_THAT(num_unsharded_blocks, testing::AnyOf(31, 32));
  EXPECT_EQ(count_blocks(2), num_unsharded_blocks);
  EXPECT_EQ(count_blocks(4), num_unsharded_blocks / 2);
}

}  // namespace
}  // namespace caravan
