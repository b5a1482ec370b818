// The shuffles and kernels/cuda/primitives.cuh on the CPU. The layouts follow the PTX ISA's
// formulas, with a group (lane / 4) and a thread in that group (lane % 4).

#include "kernels/cuda/primitives.cuh"

#include <cfloat>

#include "absl/strings/str_format.h"
#include "tests/support/cuda_emulation/statistics.h"
#include "tests/support/cuda_emulation/threads.h"

namespace caravan::emulation {
namespace {

using cuda::kWarpSize;

bool IsAligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

bool IsSharedChunk(const void* pointer) {
  return IsAligned(pointer) && GetSharedMemory().Contains(pointer, 16);
}

template <typename T>
T ShuffleXor(unsigned mask, T value, int lane_mask) {
  struct Operands {
    T input;
    int lane_mask;
    T output;
  };
  if (mask != cuda::kFullMask || lane_mask >= kWarpSize) {
    RaiseFault(absl::StrFormat("shfl: mask=%#x and lane_mask=%d do not span exactly one warp", mask,
                               lane_mask));
    return value;
  }
  Operands operands = {value, lane_mask, {}};
  RunWarpInstruction(
      [](const LaneOperands& lanes) {
        for (int lane = 0; lane < kWarpSize; ++lane) {
          auto& lane_operands = *static_cast<Operands*>(lanes[lane]);
          lane_operands.output =
              static_cast<Operands*>(lanes[lane ^ lane_operands.lane_mask])->input;
        }
      },
      &operands);
  return operands.output;
}

struct LdMatrixOperands {
  const Bf16* row;
  uint32_t* fragments;
};

template <bool kTransposed>
void EmulateLdMatrix(const LaneOperands& lanes) {
  const Bf16* rows[kWarpSize];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    rows[lane] = static_cast<LdMatrixOperands*>(lanes[lane])->row;
    if (!IsSharedChunk(rows[lane])) {
      return RaiseFault(absl::StrFormat(
          "ldmatrix: the row address of lane %d is misaligned or outside shared memory", lane));
    }
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto get_element = [&](int column) -> uint32_t {
        return static_cast<uint32_t>(kTransposed ? rows[8 * matrix + column][lane / 4]
                                                 : rows[8 * matrix + lane / 4][column]);
      };
      static_cast<LdMatrixOperands*>(lanes[lane])->fragments[matrix] =
          get_element(lane % 4 * 2) | get_element(lane % 4 * 2 + 1) << 16;
    }
  }
}

struct MmaOperands {
  const uint32_t* a;
  uint32_t b[2];
  float* sum;
};

float GetBf16Element(const uint32_t* packed_pairs, int i) {
  return FromBf16(static_cast<Bf16>(packed_pairs[i / 2] >> (i % 2 * 16)));
}

void EmulateMma(const LaneOperands& lanes) {
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto& operands = *static_cast<MmaOperands*>(lanes[lane]);
    const int group = lane / 4;
    const int thread_in_group = lane % 4;
    for (int i = 0; i < 8; ++i) {
      a[group + (i % 4 < 2 ? 0 : 8)][thread_in_group * 2 + i % 2 + (i < 4 ? 0 : 8)] =
          GetBf16Element(operands.a, i);
    }
    for (int i = 0; i < 4; ++i)
      b[thread_in_group * 2 + i % 2 + (i < 2 ? 0 : 8)][group] = GetBf16Element(operands.b, i);
  }
  const float corruption_factor = IsMmaCorrupted() ? kCorruptionFactor : 1;
  float product[16][8] = {};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int i = 0; i < 4; ++i) {
      static_cast<MmaOperands*>(lanes[lane])->sum[i] +=
          corruption_factor * product[lane / 4 + (i < 2 ? 0 : 8)][lane % 4 * 2 + i % 2];
    }
  }
}

}  // namespace
}  // namespace caravan::emulation

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's name.
float __shfl_xor_sync(unsigned mask, float value, int lane_mask) {
  return caravan::emulation::ShuffleXor(mask, value, lane_mask);
}

unsigned long long __shfl_xor_sync(unsigned mask, unsigned long long value, int lane_mask) {
  return caravan::emulation::ShuffleXor(mask, value, lane_mask);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace caravan::cuda {

void* GetDynamicSharedMemory() { return emulation::GetSharedMemory().data(); }

float Exp2(float exponent) {
  const float result = std::exp2(exponent);
  return result < FLT_MIN ? 0 : result;
}

uint32_t PackBf16(float low_value, float high_value) {
  return static_cast<uint32_t>(ToBf16(low_value)) | static_cast<uint32_t>(ToBf16(high_value)) << 16;
}

uint32_t PackFp8(float low_value, float high_value) {
  return static_cast<uint32_t>(ToFp8(low_value)) | static_cast<uint32_t>(ToFp8(high_value)) << 8;
}

// In double, no operand is subnormal, which would be slow on x86. The kernels' results are exact,
// so rounding to float before bf16 changes none.
uint32_t FmaBf16Pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto compute_fma = [&](int i) {
    const double product =
        static_cast<double>(emulation::GetBf16Element(&a, i)) * emulation::GetBf16Element(&b, i);
    return static_cast<float>(product + emulation::GetBf16Element(&c, i));
  };
  return PackBf16(compute_fma(0), compute_fma(1));
}

void CopyAsync(void* shared_address, const void* global_address, bool is_valid) {
  if (!emulation::IsSharedChunk(shared_address) || !emulation::IsAligned(global_address) ||
      !emulation::IsDeviceMemory(global_address, 16)) {
    return emulation::RaiseFault(absl::StrFormat(
        "cp.async: shared_address=%p or global_address=%p is misaligned or out of bounds",
        shared_address, global_address));
  }
  if (is_valid) emulation::LoadCounter::RecordLoad(global_address, 16);
  emulation::StartAsyncCopy(shared_address, is_valid ? global_address : nullptr);
}

void CommitAsyncCopies() { emulation::CommitAsyncCopyGroup(); }

template <int kMaxPendingGroups>
void WaitForAsyncCopies() {
  emulation::CompleteAsyncCopies(kMaxPendingGroups);
}

template void WaitForAsyncCopies<0>();
template void WaitForAsyncCopies<1>();
template void WaitForAsyncCopies<2>();

uint4 LoadStreaming(const void* global_address) {
  emulation::LoadCounter::RecordLoad(global_address, 16);
  return *static_cast<const uint4*>(global_address);
}

void PrefetchToL2(const void* global_address) {
  if (!emulation::IsDeviceMemory(global_address, 1)) {
    emulation::RaiseFault(
        absl::StrFormat("prefetch: global_address=%p is outside device memory", global_address));
  }
}

void TriggerDependentLaunch() {}
void GridDependencySync() { emulation::RecordGridSync(); }

void LdMatrixX4(const Bf16* row, uint32_t (&fragments)[4]) {
  emulation::LdMatrixOperands operands = {row, fragments};
  emulation::RunWarpInstruction(emulation::EmulateLdMatrix<false>, &operands);
}

void LdMatrixX4Trans(const Bf16* row, uint32_t (&fragments)[4]) {
  emulation::LdMatrixOperands operands = {row, fragments};
  emulation::RunWarpInstruction(emulation::EmulateLdMatrix<true>, &operands);
}

void MmaM16N8K16(const uint32_t (&a)[4], uint32_t b_left, uint32_t b_right, float (&sum)[4]) {
  emulation::MmaOperands operands = {a, {b_left, b_right}, sum};
  emulation::RunWarpInstruction(emulation::EmulateMma, &operands);
}

}  // namespace caravan::cuda
