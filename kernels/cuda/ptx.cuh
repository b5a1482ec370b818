#pragma once

// The definitions of primitives.cuh for compute capability 8.0 and newer.

namespace caravan::cuda {

__device__ __forceinline__ uint32_t ToSharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void* GetDynamicSharedMemory() {
  extern __shared__ uint4 shared_memory[];
  return shared_memory;
}

__device__ __forceinline__ float Exp2(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
}

__device__ __forceinline__ uint32_t PackBf16(float low_value, float high_value) {
  uint32_t pair;
  // The instruction puts its first source in the upper half.
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high_value), "f"(low_value));
  return pair;
}

__device__ __forceinline__ uint32_t PackFp8(float low_value, float high_value) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high_value), "f"(low_value));
  return pair;
#else
  // Compute capability 8.9 runs this too, from the machine code for 8.0.
  return static_cast<uint32_t>(ToFp8(low_value)) | static_cast<uint32_t>(ToFp8(high_value)) << 8;
#endif
}

__device__ __forceinline__ uint32_t FmaBf16Pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

__device__ __forceinline__ void CopyAsync(void* shared_address, const void* global_address,
                                          bool is_valid) {
  asm volatile(
      "{ .reg .pred ignore; setp.eq.s32 ignore, %2, 0;"
      "  cp.async.cg.shared.global [%0], [%1], 16, ignore; }"
      :
      : "r"(ToSharedAddress(shared_address)), "l"(__cvta_generic_to_global(global_address)),
        "r"(is_valid ? 1 : 0)
      : "memory");
}

__device__ __forceinline__ void CommitAsyncCopies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kMaxPendingGroups>
__device__ void WaitForAsyncCopies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kMaxPendingGroups) : "memory");
}

__device__ __forceinline__ uint4 LoadStreaming(const void* global_address) {
  uint4 loaded_words;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(loaded_words.x), "=r"(loaded_words.y), "=r"(loaded_words.z),
                 "=r"(loaded_words.w)
               : "l"(__cvta_generic_to_global(global_address)));
  return loaded_words;
}

__device__ __forceinline__ void PrefetchToL2(const void* global_address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(global_address)));
}

__device__ __forceinline__ void TriggerDependentLaunch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void GridDependencySync() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void LdMatrixX4(const Bf16* row, uint32_t (&fragments)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(ToSharedAddress(row))
               : "memory");
}

__device__ __forceinline__ void LdMatrixX4Trans(const Bf16* row, uint32_t (&fragments)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(ToSharedAddress(row))
               : "memory");
}

__device__ __forceinline__ void MmaM16N8K16(const uint32_t (&a)[4], uint32_t b_left,
                                            uint32_t b_right, float (&sum)[4]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right));
}

}  // namespace caravan::cuda
