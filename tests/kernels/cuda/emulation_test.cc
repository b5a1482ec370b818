// Each kernel here has an injected bug, which the emulation must detect.

#include "kernels/cuda/reductions.cuh"
#include "kernels/cuda/vectors.cuh"
#include "tests/kernels/cuda/test_stream.h"

namespace caravan::cuda {
namespace {

constexpr int kNumThreads = 64;
using SharedVec4s = Vec4[kNumThreads];

enum class Bug {
  kNone,
  kNoCommit,
  kNoWait,
  kPendingGroup,
  kNoBarrier,
  kNoSecondBarrier,
  kShiftedIndex
};

// Reverses `vectors` through shared memory, and then starts to overwrite the shared memory.
void ReverseKernel(Vec4* vectors, Bug bug) {
  SharedVec4s& shared_vectors = GetSharedMemoryAs<SharedVec4s>();
  const int shift = bug == Bug::kShiftedIndex ? 1 : 0;
  CopyAsync(&shared_vectors[threadIdx.x], &vectors[threadIdx.x + shift], true);
  if (bug != Bug::kNoCommit) CommitAsyncCopies();
  if (bug == Bug::kPendingGroup) WaitForAsyncCopies<1>();
  if (bug != Bug::kNoWait && bug != Bug::kPendingGroup) WaitForAsyncCopies<0>();
  if (bug != Bug::kNoBarrier) __syncthreads();
  vectors[threadIdx.x] = shared_vectors[kNumThreads - 1 - threadIdx.x];
  if (bug != Bug::kNoSecondBarrier) __syncthreads();
  CopyAsync(&shared_vectors[threadIdx.x], &vectors[threadIdx.x], true);
}

class EmulationTest : public testing::Test {
 protected:
  ~EmulationTest() override { cudaDeviceReset(); }

  template <typename... Parameters, typename... Arguments>
  absl::Status RunKernel(void (*kernel)(Parameters...), Arguments... arguments) {
    const LaunchConfig launch_config = {dim3(1), kNumThreads, sizeof(SharedVec4s)};
    RETURN_IF_ERROR(
        CheckCuda(LaunchKernel(stream_.get(), launch_config, kernel, arguments...), "launching"));
    return stream_.SynchronizeStream();
  }

  bool IsReversalCorrect(Bug bug) {
    std::vector<Vec4> vectors(kNumThreads);
    for (int i = 0; i < kNumThreads; ++i) vectors[i].elements[0] = i;
    Vec4* const data = stream_.UploadVector(vectors);
    EXPECT_OK(RunKernel(ReverseKernel, data, bug));
    int expected = kNumThreads;
    return std::ranges::all_of(stream_.DownloadVector(data, kNumThreads),
                               [&](const Vec4& vec) { return vec.elements[0] == --expected; });
  }

  TestStream stream_;
};

TEST_F(EmulationTest, MissingWaitOrBarrierCorruptsResult) {
  EXPECT_TRUE(IsReversalCorrect(Bug::kNone));
  EXPECT_FALSE(IsReversalCorrect(Bug::kNoCommit));
  EXPECT_FALSE(IsReversalCorrect(Bug::kNoWait));
  EXPECT_FALSE(IsReversalCorrect(Bug::kPendingGroup));
  EXPECT_FALSE(IsReversalCorrect(Bug::kNoBarrier));
  EXPECT_FALSE(IsReversalCorrect(Bug::kNoSecondBarrier));
}

TEST_F(EmulationTest, OutOfBoundsAsyncCopyIsStickyFault) {
  EXPECT_ERROR(
      RunKernel(ReverseKernel, stream_.AllocateArray<Vec4>(kNumThreads), Bug::kShiftedIndex),
      kInternal, "cp.async");
  EXPECT_ERROR(RunKernel(+[] {}), kInternal, "cp.async");
}

TEST_F(EmulationTest, DivergentBarrierFaults) {
  EXPECT_ERROR(RunKernel(+[] {
                 if (GetWarpId() == 0) __syncthreads();
               }),
               kInternal, "other warps wait at a barrier");
}

TEST_F(EmulationTest, DivergentShuffleFaults) {
  EXPECT_ERROR(RunKernel(+[] {
                 if (GetLaneId() < 16) WarpReduce(1.0F, Sum());
               }),
               kInternal, "diverged");
}

TEST_F(EmulationTest, MisalignedLdMatrixFaults) {
  EXPECT_ERROR(RunKernel(+[] {
                 uint32_t fragments[4];
                 LdMatrixX4(&GetSharedMemoryAs<Bf16>() + 8 * GetLaneId() + 4, fragments);
               }),
               kInternal, "ldmatrix");
}

TEST_F(EmulationTest, PdlKernelWithoutGridDependencySyncFaults) {
  ASSERT_EQ(
      LaunchWithPdl(stream_.get(), {dim3(1), 32}, +[] { GridDependencySync(); }), cudaSuccess);
  ASSERT_OK(stream_.SynchronizeStream());
  ASSERT_EQ(LaunchWithPdl(stream_.get(), {dim3(1), 32}, +[] {}), cudaSuccess);
  EXPECT_ERROR(stream_.SynchronizeStream(), kInternal, "never called GridDependencySync");
}

TEST_F(EmulationTest, UninitializedMemoryIsNan) {
  auto* const data = stream_.AllocateArray<float>(2);
  ASSERT_OK(RunKernel(+[](float* output) { output[0] = GetSharedMemoryAs<float>(); }, data));
  EXPECT_THAT(stream_.DownloadVector(data, 2), testing::Each(testing::IsNan()));
}

TEST_F(EmulationTest, OutOfBoundsOrMisalignedAccessCrashes) {
  auto* const data = stream_.AllocateArray<float>(kNumThreads);
  EXPECT_DEATH(
      RunKernel(+[](float* output) { output[threadIdx.x + 1] = 0; }, data).IgnoreError(), "");
  EXPECT_DEATH(RunKernel(+[] { (&GetSharedMemoryAs<Vec4>())[threadIdx.x + 1] = {}; }).IgnoreError(),
               "");
  EXPECT_DEATH(
      RunKernel(+[](float* output) { StoreVec4({}, output + 1); }, data).IgnoreError(), "");
}

TEST_F(EmulationTest, OutOfMemoryErrorReportsSizes) {
  const ScopedEnv memory_limit("CARAVAN_EMULATED_MIB", "10");
  DeviceArena arena;
  ASSERT_OK(arena.Allocate<float>(1 << 20));
  EXPECT_ERROR(arena.Allocate<float>(2 << 20), kResourceExhausted,
               "has allocated 4 MiB and needs 8.0 MiB more, but 6.0 of 10 MiB");
}

TEST_F(EmulationTest, LaunchBeyondHardwareLimitsIsRejected) {
  for (const LaunchConfig launch_config :
       {LaunchConfig{dim3(0), 32}, LaunchConfig{dim3(1, 65536), 32}, LaunchConfig{dim3(1), 1056},
        LaunchConfig{dim3(1), 32, 49 << 10}}) {
    EXPECT_NE(LaunchKernel(stream_.get(), launch_config, +[] {}), cudaSuccess);
  }
}

TEST_F(EmulationTest, PrematureStagingBufferReuseCorruptsTransfer) {
  PinnedBuffer staging;
  ASSERT_OK(staging.Reserve(sizeof(int)));
  int* const data = stream_.AllocateArray<int>(1);
  *staging.data<int>() = 1;
  cudaMemcpyAsync(data, staging.data<int>(), sizeof(int), cudaMemcpyHostToDevice, stream_.get());
  *staging.data<int>() = 2;
  EXPECT_THAT(stream_.DownloadVector(data, 1), testing::ElementsAre(2));
}

TEST_F(EmulationTest, GraphKeepsArgumentsAndCaptureForbidsSynchronization) {
  int* const data = stream_.UploadVector(std::vector{0});

  cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeThreadLocal);
  EXPECT_ERROR(RunKernel(
                   +[](int* sum, int value) { atomicAdd(sum, value); }, data, 3),
               kInternal, "capturing");
  cudaGraph_t graph = nullptr;
  cudaStreamEndCapture(stream_.get(), &graph);
  for (int i = 0; i < 2; ++i) cudaGraphLaunch(graph, stream_.get());
  cudaGraphDestroy(graph);
  EXPECT_THAT(stream_.DownloadVector(data, 1), testing::ElementsAre(2 * kNumThreads * 3));
}

}  // namespace
}  // namespace caravan::cuda
