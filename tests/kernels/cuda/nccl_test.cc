// NCCL on a single GPU: the library loads, and its collectives also run in a CUDA graph.

#include <cstdlib>
#include <thread>

#include "kernels/cuda/communicator.h"
#include "kernels/cuda/runtime/graph_cache.h"
#include "kernels/cuda/step_context.h"
#include "tests/kernels/cuda/test_stream.h"

namespace caravan::cuda {
namespace {

TEST(NcclTest, ShardErrorReleasesTheBarrier) {
  ShardGroup group(2, nullptr);
  std::jthread waiting_thread([&] { EXPECT_ERROR(group.Barrier({}), kInternal, "a fault"); });
  EXPECT_ERROR(group.Barrier(absl::InternalError("a fault")), kInternal, "a fault");
  waiting_thread.join();
  EXPECT_ERROR(group.Barrier({}), kInternal, "a fault") << "after the other shard has exited";
}

TEST(NcclTest, SocketsDefaultToLoopbackUnlessTheEnvironmentNamesAnInterface) {
  const ScopedEnv interface("NCCL_SOCKET_IFNAME", "lo");
  const absl::Status status = NcclGroup::ConnectRanks(1).status();
  if (absl::IsFailedPrecondition(status)) GTEST_SKIP() << status;
  EXPECT_STREQ(std::getenv("NCCL_SOCKET_IFNAME"), "lo");
  unsetenv("NCCL_SOCKET_IFNAME");
  ASSERT_OK(NcclGroup::ConnectRanks(1));
  EXPECT_STREQ(std::getenv("NCCL_SOCKET_IFNAME"), "=lo");
}

TEST(NcclTest, SingleRankCollectivesReturnTheirInput) {
  const auto group = ShardGroup::ConnectShards(1);
  if (absl::IsFailedPrecondition(group.status())) GTEST_SKIP() << group.status();
  ASSERT_OK(group);
  TestStream stream;
  CudaCommunicator communicator(*group, 0, stream.get());
  GraphCache graphs(stream.get());
  const Fp32Tensor shard_tensor = {
      stream.UploadVector(std::vector<float>{1, 2, 3, -1, 4, 5, 6, -1}), 2, 3, 4};
  const Fp32Tensor gathered_tensor = {stream.AllocateArray<float>(6), 2, 3, 3};
  const StepWorkspace workspace = {
      .all_gather_staging = stream.AllocateArray<float>(communicator.GetStagingSize(2, 3))};
  CudaStepContext step = {.workspace = &workspace};
  const Event end_event = CreateEvent().value();
  for (int run = 0; run < 3; ++run) {
    ASSERT_EQ(cudaMemsetAsync(gathered_tensor.data, 0, 6 * sizeof(float), stream.get()),
              cudaSuccess);
    const auto launch_collectives = [&] {
      communicator.AllReduce(step, shard_tensor);
      communicator.AllGather(step, shard_tensor, gathered_tensor);
      return step.status;
    };
    ASSERT_OK(graphs.LaunchStep({2}, launch_collectives, [&] { return communicator.Barrier({}); }));
    ASSERT_EQ(cudaEventRecord(end_event.get(), stream.get()), cudaSuccess);
    ASSERT_OK(communicator.WaitForEvent(end_event.get()));
    EXPECT_THAT(stream.DownloadVector(gathered_tensor.data, 6),
                testing::ElementsAre(1, 2, 3, 4, 5, 6));
  }
}

}  // namespace
}  // namespace caravan::cuda
