// The emulator's twin of kernels/ptx/maximum.cuh.
#pragma once

#include "common/numbers.cuh"

namespace gpuconv {

// +0 counts as greater than -0.
inline float maximum(float a, float b) {
  if (a != a || b != b) return __builtin_nanf("");
  return a == b ? __uint_as_float(__float_as_uint(a) & __float_as_uint(b)) : a > b ? a : b;
}

template <class T>
float half_of_pair(unsigned pair, int half) {
  return widen(T{static_cast<unsigned short>(pair >> 16 * half)});
}

template <class T>
unsigned maximum_of_pairs(unsigned a, unsigned b) {
  return round_pair<T>(maximum(half_of_pair<T>(a, 0), half_of_pair<T>(b, 0)),
                       maximum(half_of_pair<T>(a, 1), half_of_pair<T>(b, 1)));
}

template <class T>
unsigned greater_or_nan_mask(unsigned a, unsigned b) {
  unsigned mask = 0;
  for (int half = 0; half < 2; ++half) {
    const float value = half_of_pair<T>(a, half);
    if (value > half_of_pair<T>(b, half) || value != value) mask |= 0xffffu << 16 * half;
  }
  return mask;
}

}  // namespace gpuconv
