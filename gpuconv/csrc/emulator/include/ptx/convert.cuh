// The emulator's twin of kernels/ptx/convert.cuh.
#pragma once

#include "common/types.cuh"

namespace gpuconv {

template <class T>
constexpr emulator::Format kFormat = kSame<T, Half>       ? emulator::Format::f16
                                     : kSame<T, BFloat16> ? emulator::Format::bf16
                                                          : emulator::Format::tf32;

inline float to_float(Half x) { return emulator::half_to_float(x.bits); }

template <class T>
unsigned round_pair(float low, float high) {
  return emulator::round_to(kFormat<T>, low) | unsigned(emulator::round_to(kFormat<T>, high)) << 16;
}

inline unsigned round_tf32(float x) { return (__float_as_uint(x) + (__builtin_isfinite(x) ? 0x1000 : 0)) & 0xffffe000; }

}  // namespace gpuconv
