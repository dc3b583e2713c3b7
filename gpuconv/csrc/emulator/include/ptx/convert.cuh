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

}  // namespace gpuconv
