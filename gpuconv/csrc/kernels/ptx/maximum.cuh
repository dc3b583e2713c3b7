// Maxima that keep NaN, of floats and of two 16-bit values in a register.
#pragma once

#include "ptx/convert.cuh"

namespace gpuconv {

GPUCONV_DEVICE float maximum(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

template <class T>
GPUCONV_DEVICE unsigned maximum_of_pairs(unsigned a, unsigned b) {
  unsigned larger;
  if constexpr (kSame<T, Half>) {
    asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  } else {
    asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  }
  return larger;
}

// All ones in each half where `a` is greater than `b`, or is NaN.
template <class T>
GPUCONV_DEVICE unsigned greater_or_nan_mask(unsigned a, unsigned b) {
  unsigned greater, nan;
  if constexpr (kSame<T, Half>) {
    asm("set.gt.u32.f16x2 %0, %1, %2;" : "=r"(greater) : "r"(a), "r"(b));
    asm("set.nan.u32.f16x2 %0, %1, %1;" : "=r"(nan) : "r"(a));
  } else {
#if __CUDA_ARCH__ >= 900
    asm("set.gt.u32.bf16x2 %0, %1, %2;" : "=r"(greater) : "r"(a), "r"(b));
    asm("set.nan.u32.bf16x2 %0, %1, %1;" : "=r"(nan) : "r"(a));
#else
    // Before Hopper there is no bfloat16 comparison, so each half is compared as a float.
    const auto wins = [](unsigned a, unsigned b) {
      unsigned mask;
      asm("{ .reg .pred p; setp.nan.f32 p, %1, %1; set.gt.or.u32.f32 %0, %1, %2, p; }"
          : "=r"(mask)
          : "f"(__uint_as_float(a)), "f"(__uint_as_float(b)));
      return mask;
    };
    greater = __byte_perm(wins(a << 16, b << 16), wins(a & 0xffff0000u, b & 0xffff0000u), 0x5410), nan = 0;
#endif
  }
  return greater | nan;
}

}  // namespace gpuconv
