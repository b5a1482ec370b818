#pragma once

#include <array>

#include "tests/support/cuda_emulation/emulation.h"

// The fiber scheduler's interface for a kernel's threads.

namespace caravan::emulation {

// The operands of each lane for a warp-wide instruction.
using LaneOperands = std::array<void*, 32>;
using WarpInstruction = void (*)(const LaneOperands&);

// Returns once every lane of the warp has arrived and `instruction` has run once.
void RunWarpInstruction(WarpInstruction instruction, void* operands);

// Kernels never overlap here, so the only check is that a PDL kernel calls GridDependencySync.
void RecordGridSync();

GuardedMemory& GetSharedMemory();

// A copy of 16 bytes, or of zeros if `source` is null. Its destination is NaN until it completes.
void StartAsyncCopy(void* destination, const void* source);
void CommitAsyncCopyGroup();
void CompleteAsyncCopies(int max_pending_groups);

// Whether CARAVAN_EMULATED_CORRUPT was "mma" when the kernel started.
bool IsMmaCorrupted();

}  // namespace caravan::emulation
