// Conversions between float and the narrower formats. All round to nearest.
#pragma once

#include "common/types.cuh"

namespace gpuconv {

GPUCONV_DEVICE float to_float(Half x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

// Two values of the 16-bit type T in one register, `low` at the lower address.
template <class T>
GPUCONV_DEVICE unsigned round_pair(float low, float high) {
  unsigned pair;
  if constexpr (kSame<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

}  // namespace gpuconv
