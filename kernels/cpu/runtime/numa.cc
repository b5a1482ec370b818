#include "kernels/cpu/runtime/numa.h"

#include <numa.h>
#include <sched.h>

#include <map>
#include <mutex>
#include <ranges>

namespace caravan::cpu {

// Linux's first-touch policy allocates a page on the node of the faulting thread, and falls back to
// another node if that node is full. CPU affinity therefore gives locality without a memory limit.
void BindToNumaNodes(Shard shard) {
  static std::mutex mutex;  // libnuma initializes its CPU table lazily, without a lock.
  const std::scoped_lock lock(mutex);
  cpu_set_t allowed_cpus;
  if (shard.num_shards == 1 || numa_available() < 0) return;
  if (sched_getaffinity(0, sizeof(allowed_cpus), &allowed_cpus) != 0) return;
  std::map<int, cpu_set_t> cpus_by_node;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed_cpus)) CPU_SET(cpu, &cpus_by_node[numa_node_of_cpu(cpu)]);
  }
  // Shards have equal numbers of threads, so an uneven partition would oversubscribe some nodes.
  const int num_nodes = std::ssize(cpus_by_node);
  if (num_nodes % shard.num_shards != 0 && shard.num_shards % num_nodes != 0) return;

  const Range node_range = shard.GetHeadRange(num_nodes);
  cpu_set_t shard_cpus = {};
  for (const auto& [node, node_cpus] :
       cpus_by_node | std::views::drop(node_range.offset) | std::views::take(node_range.length)) {
    CPU_OR(&shard_cpus, &shard_cpus, &node_cpus);
  }
  sched_setaffinity(0, sizeof(shard_cpus), &shard_cpus);
}

}  // namespace caravan::cpu
