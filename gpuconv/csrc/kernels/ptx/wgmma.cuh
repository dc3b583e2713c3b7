// Hopper's asynchronous tensor-core product (sm_90a), for the four warps of a warpgroup together. Each warp gives 16
// rows of A in registers and holds their sums, both laid out as for mma.sync (see mma.cuh). B stays in shared memory.
#pragma once

#include "ptx/memory.cuh"

namespace gpuconv {

// Before the first product, and after any other write to the registers that a product uses.
GPUCONV_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

GPUCONV_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until its group is waited for, a product owns its sums, its registers of A and its part of shared memory.
template <int kPending>
GPUCONV_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving its own accesses to a register across a fence or a wait.
GPUCONV_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
GPUCONV_DEVICE void pin(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }

// A warpgroup gives registers to the block's pool, or waits to take them from it.
template <int kRegisters>
GPUCONV_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
GPUCONV_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

#define GPUCONV_FIRST_32                                                   \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define GPUCONV_NEXT_32                                                              \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define GPUCONV_SUMS_4(j) "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])
#define GPUCONV_SUMS_16(j) GPUCONV_SUMS_4(j), GPUCONV_SUMS_4(j + 1), GPUCONV_SUMS_4(j + 2), GPUCONV_SUMS_4(j + 3)
#define GPUCONV_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)), "n"(int(kDown))
#define GPUCONV_WGMMA(depth, type, transpose_64, transpose_128)                                                   \
  if constexpr (kColumns == 8) {                                                                                  \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %37, 0; wgmma.mma_async.sync.aligned.m64n64" depth ".f32." type  \
                 "." type " {" GPUCONV_FIRST_32 "}, {%32, %33, %34, %35}, %36, p, 1, 1" transpose_64 "; }"        \
                 : GPUCONV_SUMS_16(0), GPUCONV_SUMS_16(4)                                                         \
                 : GPUCONV_INPUTS);                                                                               \
  } else {                                                                                                        \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %69, 0; wgmma.mma_async.sync.aligned.m64n128" depth ".f32." type \
                 "." type " {" GPUCONV_FIRST_32 ", " GPUCONV_NEXT_32                                              \
                 "}, {%64, %65, %66, %67}, %68, p, 1, 1" transpose_128 "; }"                                      \
                 : GPUCONV_SUMS_16(0), GPUCONV_SUMS_16(4), GPUCONV_SUMS_16(8), GPUCONV_SUMS_16(12)                \
                 : GPUCONV_INPUTS);                                                                               \
  }

// Starts sums += A B (or sums = A B), over 32 bytes of terms, for 64 or 128 columns. `b` is a descriptor of shared
// memory. With kDown the terms run down B's rows, which TF32 does not allow.
template <class T, bool kDown, int kColumns>
GPUCONV_DEVICE void wgmma(float (&sums)[kColumns][4], const Chunk& a, unsigned long long b, bool accumulate = true) {
  static_assert((kColumns == 8 || kColumns == 16) && !(kDown && kSame<T, float>));
  if constexpr (kSame<T, Half>) {
    GPUCONV_WGMMA("k16", "f16", ", %38", ", %70")
  } else if constexpr (kSame<T, BFloat16>) {
    GPUCONV_WGMMA("k16", "bf16", ", %38", ", %70")
  } else {
    GPUCONV_WGMMA("k8", "tf32", "", "")
  }
}

#undef GPUCONV_WGMMA
#undef GPUCONV_INPUTS
#undef GPUCONV_SUMS_16
#undef GPUCONV_SUMS_4
#undef GPUCONV_NEXT_32
#undef GPUCONV_FIRST_32

}  // namespace gpuconv
