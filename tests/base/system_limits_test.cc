#include "base/system_limits.h"

#include <sys/resource.h>
#include <unistd.h>

#include "base/files.h"
#include "base/status.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

class SystemLimitsTest : public testing::Test {
 protected:
  SystemLimitsTest() {
    WriteSystemFile("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n");
  }

  void WriteSystemFile(const std::string& relative_path, const std::string& contents) {
    std::filesystem::create_directories((root_.path() / relative_path).parent_path());
    EXPECT_OK(WriteFile(root_.path() / relative_path, contents));
  }

  int64_t GetAvailableBytes() const { return GetAvailableMemoryBytes(root_.path()).value(); }
  int CountCores() const { return CountUsableCores(root_.path()); }

  TempDirectory root_;
};

TEST_F(SystemLimitsTest, UnlimitedCgroupHasNoEffect) {
  const int num_cores = CountCores();
  WriteSystemFile("proc/self/cgroup", "0::/\n");
  WriteSystemFile("sys/fs/cgroup/cpu.max", "max 100000\n");
  WriteSystemFile("sys/fs/cgroup/memory.max", "max\n");
  EXPECT_EQ(CountCores(), num_cores);
  EXPECT_EQ(GetAvailableBytes(), 8000 * 1024);
}

TEST_F(SystemLimitsTest, CgroupV2AppliesLowestAncestorLimit) {
  WriteSystemFile("proc/self/cgroup", "0::/pod/app\n");
  WriteSystemFile("sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
  WriteSystemFile("sys/fs/cgroup/pod/memory.max", "5000\n");
  WriteSystemFile("sys/fs/cgroup/pod/memory.stat", "anon 1000\nfile 3500\n");
  WriteSystemFile("sys/fs/cgroup/pod/app/memory.max", "7000\n");
  EXPECT_EQ(CountCores(), 1);
  EXPECT_EQ(GetAvailableBytes(), 4000);
}

TEST_F(SystemLimitsTest, CgroupV1AppliesLimitsMountedAtRootInContainer) {
  WriteSystemFile("proc/self/cgroup", "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n");
  WriteSystemFile("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "20000\n");
  WriteSystemFile("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  WriteSystemFile("sys/fs/cgroup/memory/memory.limit_in_bytes", "6000\n");
  WriteSystemFile("sys/fs/cgroup/memory/memory.stat", "rss 5\ntotal_rss 500\n");
  EXPECT_EQ(CountCores(), 1);
  EXPECT_EQ(GetAvailableBytes(), 5500);
}

TEST_F(SystemLimitsTest, TmpfsCountsAsUsedInCgroupV2) {
  WriteSystemFile("proc/self/cgroup", "0::/\n");
  WriteSystemFile("sys/fs/cgroup/memory.max", "5000\n");
  WriteSystemFile("sys/fs/cgroup/memory.stat", "anon 1000\nfile 3500\nshmem_thp 7\nshmem 3000\n");
  EXPECT_EQ(GetAvailableBytes(), 1000);
}

TEST_F(SystemLimitsTest, TmpfsCountsAsUsedInCgroupV1) {
  WriteSystemFile("proc/self/cgroup", "5:memory:/\n");
  WriteSystemFile("sys/fs/cgroup/memory/memory.limit_in_bytes", "6000\n");
  WriteSystemFile("sys/fs/cgroup/memory/memory.stat",
                  "shmem 1\ntotal_cache 5000\ntotal_rss 500\ntotal_shmem 4000\n");
  EXPECT_EQ(GetAvailableBytes(), 1500);
}

TEST_F(SystemLimitsTest, AddressSpaceIsTheLowerOfTwoResourceLimitsMinusItsUsage) {
  WriteSystemFile("proc/self/status", "VmPeak:\t9 kB\nVmSize:\t3 kB\nVmData:\t1 kB\n");
  rlimit original_limit = {};
  getrlimit(RLIMIT_AS, &original_limit);
  if (original_limit.rlim_cur != RLIM_INFINITY) GTEST_SKIP() << "RLIMIT_AS is already set";
  // Larger than any address space, so that the limits do not affect this process.
  constexpr int64_t kLimitBytes = int64_t{1} << 60;
  const auto set_limit = [](auto resource, rlim_t num_bytes) {
    const rlimit limit = {num_bytes, RLIM_INFINITY};
    EXPECT_EQ(setrlimit(resource, &limit), 0);
  };
  set_limit(RLIMIT_DATA, kLimitBytes);
  EXPECT_EQ(GetAvailableAddressSpaceBytes(root_.path()), kLimitBytes - 1024);
  set_limit(RLIMIT_AS, kLimitBytes);
  EXPECT_EQ(GetAvailableAddressSpaceBytes(root_.path()), kLimitBytes - 3072);
  set_limit(RLIMIT_DATA, RLIM_INFINITY);
  set_limit(RLIMIT_AS, RLIM_INFINITY);
  EXPECT_EQ(GetAvailableAddressSpaceBytes(root_.path()), std::nullopt);
}

TEST_F(SystemLimitsTest, SmtSiblingsCountAsOneCore) {
  for (int cpu = 0; cpu < sysconf(_SC_NPROCESSORS_CONF); ++cpu) {
    WriteSystemFile(
        absl::StrFormat("sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu),
        "0-1023\n");
  }
  EXPECT_EQ(CountCores(), 1);
}

}  // namespace
}  // namespace caravan
