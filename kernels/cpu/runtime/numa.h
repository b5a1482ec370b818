#pragma once

#include "kernels/shard.h"

namespace caravan::cpu {

// Partitions the NUMA nodes that the process may run on among the shards, and binds the calling
// thread to the partition of `shard`. That thread's child threads inherit the binding. Has no
// effect with one shard or one node.
void BindToNumaNodes(Shard shard);

}  // namespace caravan::cpu
