// Runs a grid with a fiber for each thread. Blocks, warps and lanes run in a shuffled order, and
// a warp runs alone up to its next barrier, which exposes any reliance on timing.

#include "tests/support/cuda_emulation/threads.h"

#include <boost/context/fiber.hpp>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"

dim3 threadIdx, blockIdx, gridDim;

namespace caravan::emulation {
namespace {

using boost::context::fiber;

constexpr int kNumLanes = 32;
constexpr size_t kCopyBytes = 16;
constexpr size_t kStackBytes = (64 << 10) + 320;  // Staggered across the CPU's cache sets.

// The points at which a thread can be suspended, besides the warp-wide instructions.
void SuspendAtBarrier(const LaneOperands& /*unused*/) {}
void SuspendAtExit(const LaneOperands& /*unused*/) {}

struct AsyncCopy {
  void* destination;
  const void* source;
  int group_index;
};

struct EmulatedThread {
  fiber context;
  fiber scheduler;
  WarpInstruction suspension_point = SuspendAtExit;
  void* operands = nullptr;
  std::vector<AsyncCopy> copies;
  int num_committed_groups = 0;
};

class FiberScheduler {
 public:
  void RunAllBlocks(const cudaLaunchConfig_t& config, const std::function<void()>& thread_body,
                    bool skips_first_grid_column) {
    is_mma_corrupted_ = IsCorrupted("mma");
    thread_body_ = &thread_body;
    gridDim = config.gridDim;
    must_sync_grid_ = config.numAttrs > 0 && !skips_first_grid_column;
    if (shared_memory_ == nullptr || shared_memory_->size_bytes() != config.dynamicSmemBytes) {
      shared_memory_ = std::make_unique<GuardedMemory>(config.dynamicSmemBytes, 16);
    }
    for (const int block : MakeShuffledIndices(gridDim.x * gridDim.y)) {
      if (HasFaulted()) return;
      if (block % gridDim.x == 0 && skips_first_grid_column) continue;
      blockIdx = dim3(block % gridDim.x, block / gridDim.x, 0);
      RunBlock(config.blockDim.x);
    }
    if (must_sync_grid_) RaiseFault("a PDL kernel never called GridDependencySync");
  }

  void RecordGridSync() { must_sync_grid_ = false; }

  // Called by the running thread.
  void SuspendThread(WarpInstruction suspension_point, void* operands) {
    EmulatedThread& thread = current_thread();
    thread.suspension_point = suspension_point;
    thread.operands = operands;
    thread.scheduler = std::move(thread.scheduler).resume();
  }

  EmulatedThread& current_thread() { return threads_[threadIdx.x]; }
  bool is_mma_corrupted() const { return is_mma_corrupted_; }
  GuardedMemory& shared_memory() { return *shared_memory_; }

 private:
  void RunBlock(int thread_count) {
    PoisonMemory(shared_memory_->data(), shared_memory_->size_bytes());
    for (EmulatedThread& thread : std::span(threads_).first(thread_count)) {
      thread.copies.clear();
      thread.num_committed_groups = 0;
      if (!thread.context || thread.suspension_point != SuspendAtExit) RestartFiber(thread);
    }
    std::vector<int> warps = MakeShuffledIndices(thread_count / kNumLanes);
    std::ranges::shuffle(lanes_, generator_);
    while (!HasFaulted()) {
      size_t num_exited_warps = 0;
      for (const int warp : warps) num_exited_warps += RunWarp(warp) == SuspendAtExit ? 1 : 0;
      if (num_exited_warps == warps.size()) return;
      if (num_exited_warps > 0) {
        RaiseFault(absl::StrFormat("%d of %d warps exited while the other warps wait at a barrier",
                                   num_exited_warps, warps.size()));
      }
      std::ranges::shuffle(warps, generator_);
    }
  }

  // Runs `warp` up to a barrier or its exit, and returns that suspension point.
  WarpInstruction RunWarp(int warp) {
    EmulatedThread* const threads = &threads_[warp * kNumLanes];
    while (!HasFaulted()) {
      LaneOperands operands;
      for (const int lane : lanes_) {
        threadIdx.x = warp * kNumLanes + lane;
        threads[lane].context = std::move(threads[lane].context).resume();
        operands[lane] = threads[lane].operands;
      }
      const WarpInstruction suspension_point = threads[0].suspension_point;
      if (std::count_if(threads, threads + kNumLanes, [&](EmulatedThread& thread) {
            return thread.suspension_point != suspension_point;
          }) > 0) {
        RaiseFault(absl::StrFormat(
            "the lanes of warp %d diverged at a barrier or a warp-wide instruction", warp));
      } else if (suspension_point == SuspendAtBarrier || suspension_point == SuspendAtExit) {
        return suspension_point;
      } else {
        suspension_point(operands);
      }
    }
    return SuspendAtExit;
  }

  // A fiber is reused for the same thread index of every block, unless a fault leaves it suspended.
  void RestartFiber(EmulatedThread& thread) {
    thread.context = fiber(std::allocator_arg, boost::context::fixedsize_stack(kStackBytes),
                           [this, &thread](fiber&& scheduler) -> fiber {
                             thread.scheduler = std::move(scheduler);
                             while (true) {
                               (*thread_body_)();
                               SuspendThread(SuspendAtExit, nullptr);
                             }
                           });
  }

  std::vector<int> MakeShuffledIndices(int num_indices) {
    std::vector<int> indices(num_indices);
    std::iota(indices.begin(), indices.end(), 0);
    std::ranges::shuffle(indices, generator_);
    return indices;
  }

  std::minstd_rand generator_{static_cast<unsigned>(GetEnvInt("CARAVAN_EMULATED_SEED", 1))};
  std::vector<int> lanes_ = MakeShuffledIndices(kNumLanes);
  std::array<EmulatedThread, 1024> threads_;
  std::unique_ptr<GuardedMemory> shared_memory_;
  const std::function<void()>* thread_body_ = nullptr;
  bool must_sync_grid_ = false;
  bool is_mma_corrupted_ = false;
};

FiberScheduler& scheduler = *new FiberScheduler();  // Its fibers never end.

}  // namespace

void RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& thread_body,
             bool skips_first_grid_column) {
  scheduler.RunAllBlocks(config, thread_body, skips_first_grid_column);
}

void RunWarpInstruction(WarpInstruction instruction, void* operands) {
  scheduler.SuspendThread(instruction, operands);
}

void RecordGridSync() { scheduler.RecordGridSync(); }

GuardedMemory& GetSharedMemory() { return scheduler.shared_memory(); }

void StartAsyncCopy(void* destination, const void* source) {
  PoisonMemory(destination, kCopyBytes);
  EmulatedThread& thread = scheduler.current_thread();
  thread.copies.push_back({destination, source, thread.num_committed_groups});
}

void CommitAsyncCopyGroup() { ++scheduler.current_thread().num_committed_groups; }

void CompleteAsyncCopies(int max_pending_groups) {
  constexpr std::array<std::byte, kCopyBytes> kZeros{};
  EmulatedThread& thread = scheduler.current_thread();
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() &&
         copy->group_index < thread.num_committed_groups - max_pending_groups;
       ++copy) {
    std::memcpy(copy->destination, copy->source ? copy->source : kZeros.data(), kCopyBytes);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

bool IsMmaCorrupted() { return scheduler.is_mma_corrupted(); }

}  // namespace caravan::emulation

// NOLINTNEXTLINE(bugprone-reserved-identifier): CUDA's name.
void __syncthreads() {
  caravan::emulation::RunWarpInstruction(caravan::emulation::SuspendAtBarrier, nullptr);
}
