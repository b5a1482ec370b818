#include "base/system_limits.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/status.h"

namespace caravan {
namespace {

namespace fs = std::filesystem;

// Returns the whitespace-separated fields of `file`, or an empty vector if it cannot be read.
std::vector<std::string> ReadFields(const fs::path& file) {
  return absl::StrSplit(ReadFile(file).value_or(""), absl::ByAnyChar(" \t\n"), absl::SkipEmpty());
}

// Returns nullopt for a missing field, and for "max" and -1, which both mean unlimited.
std::optional<int64_t> ParseField(const std::vector<std::string>& fields, size_t index = 0) {
  int64_t value = 0;
  if (index >= fields.size() || !absl::SimpleAtoi(fields[index], &value) || value < 0) return {};
  return value;
}

std::optional<int64_t> ParseFieldAfterKey(const std::vector<std::string>& fields,
                                          absl::string_view key) {
  return ParseField(fields, std::find(fields.begin(), fields.end(), key) - fields.begin() + 1);
}

// Returns the directory of every cgroup, v1 or v2, that can limit `controller` for this process.
std::vector<fs::path> ListCgroupDirectories(const fs::path& root, absl::string_view controller) {
  std::vector<fs::path> directories;
  const std::string memberships = ReadFile(root / "proc/self/cgroup").value_or("");
  for (const absl::string_view line : absl::StrSplit(memberships, '\n')) {
    // The format is id:controllers:path. cgroup v2 lists no controllers.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::set<absl::string_view> controllers = absl::StrSplit(fields[1], ',');
    if (!fields[1].empty() && !controllers.contains(controller)) continue;
    fs::path directory = root / "sys/fs/cgroup" / fields[1];
    directories.push_back(directory);
    for (const fs::path& component : fs::path(fields[2]).relative_path()) {
      directories.push_back(directory /= component);
    }
  }
  return directories;
}

int CountPhysicalCores(const fs::path& root) {
  cpu_set_t allowed_cpus;
  if (sched_getaffinity(0, sizeof(allowed_cpus), &allowed_cpus) != 0) return CPU_SETSIZE;
  std::set<std::string> sibling_lists;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed_cpus)) continue;
    const std::string siblings_path =
        absl::StrFormat("sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
    sibling_lists.insert(ReadFile(root / siblings_path).value_or(siblings_path));
  }
  return static_cast<int>(sibling_lists.size());
}

}  // namespace

int CountUsableCores(const fs::path& root) {
  int64_t num_cores = CountPhysicalCores(root);
  const auto apply_quota = [&](std::optional<int64_t> quota_us, std::optional<int64_t> period_us) {
    // Rounds down, because one throttled thread stalls the whole thread pool.
    if (quota_us && period_us > 0) {
      num_cores = std::clamp<int64_t>(*quota_us / *period_us, 1, num_cores);
    }
  };
  for (const fs::path& directory : ListCgroupDirectories(root, "cpu")) {
    const std::vector<std::string> cpu_max = ReadFields(directory / "cpu.max");
    apply_quota(ParseField(cpu_max, 0), ParseField(cpu_max, 1));
    apply_quota(ParseField(ReadFields(directory / "cpu.cfs_quota_us")),
                ParseField(ReadFields(directory / "cpu.cfs_period_us")));
  }
  return static_cast<int>(num_cores);
}

absl::StatusOr<int64_t> GetAvailableMemoryBytes(const fs::path& root) {
  const std::optional<int64_t> available_kib =
      ParseFieldAfterKey(ReadFields(root / "proc/meminfo"), "MemAvailable:");
  if (!available_kib) return absl::NotFoundError("/proc/meminfo has no valid MemAvailable entry");
  int64_t available_bytes = *available_kib * 1024;
  for (const fs::path& directory : ListCgroupDirectories(root, "memory")) {
    // The kernel can reclaim the page cache, except for shmem, which includes the files in tmpfs.
    const std::vector<std::string> stat_fields = ReadFields(directory / "memory.stat");
    const auto apply_limit = [&](const char* limit_file, const char* anonymous_key,
                                 const char* shmem_key) {
      const std::optional<int64_t> limit_bytes = ParseField(ReadFields(directory / limit_file));
      const int64_t used_bytes = ParseFieldAfterKey(stat_fields, anonymous_key).value_or(0) +
                                 ParseFieldAfterKey(stat_fields, shmem_key).value_or(0);
      if (limit_bytes) {
        available_bytes = std::clamp<int64_t>(*limit_bytes - used_bytes, 0, available_bytes);
      }
    };
    apply_limit("memory.max", "anon", "shmem");
    apply_limit("memory.high", "anon", "shmem");
    apply_limit("memory.limit_in_bytes", "total_rss", "total_shmem");
  }
  return available_bytes;
}

std::optional<int64_t> GetAvailableAddressSpaceBytes(const fs::path& root) {
  const std::vector<std::string> status_fields = ReadFields(root / "proc/self/status");
  std::optional<int64_t> available_bytes;
  const auto apply_limit = [&](auto resource, const char* usage_key) {
    rlimit limit = {};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur > INT64_MAX) return;
    const int64_t used_bytes = ParseFieldAfterKey(status_fields, usage_key).value_or(0) * 1024;
    available_bytes = std::clamp<int64_t>(static_cast<int64_t>(limit.rlim_cur) - used_bytes, 0,
                                          available_bytes.value_or(INT64_MAX));
  };
  apply_limit(RLIMIT_AS, "VmSize:");
  apply_limit(RLIMIT_DATA, "VmData:");
  return available_bytes;
}

}  // namespace caravan
