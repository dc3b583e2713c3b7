// Moving between stored elements and the types that arithmetic is done in.
#pragma once

#include "ptx/convert.cuh"

namespace gpuconv {

template <class T>
constexpr bool kIsHalfWidth = kSame<T, Half> || kSame<T, BFloat16>;

GPUCONV_DEVICE float to_float(BFloat16 x) { return bit_cast<float>(unsigned(x.bits) << 16); }

// The value of an element: float for the 16-bit types, else the element itself.
template <class T>
GPUCONV_DEVICE auto widen(T x) {
  if constexpr (kIsHalfWidth<T>) {
    return to_float(x);
  } else {
    return x;
  }
}

template <class T, class Value>
GPUCONV_DEVICE T narrow(Value x) {
  if constexpr (kIsHalfWidth<T>) {
    return T{static_cast<unsigned short>(round_pair<T>(float(x), 0.0f))};
  } else {
    return T(x);
  }
}

template <class T, int N>
GPUCONV_DEVICE Pack<float, N> widen_all(const Pack<T, N>& elements) {
  Pack<float, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = widen(elements[i]);
  return values;
}

template <class T, int N>
GPUCONV_DEVICE Pack<T, N> narrow_all(const Pack<float, N>& values) {
  if constexpr (kIsHalfWidth<T> && N % 2 == 0) {
    Pack<unsigned, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = round_pair<T>(values[2 * i], values[2 * i + 1]);
    return bit_cast<Pack<T, N>>(pairs);
  } else {
    Pack<T, N> elements;
#pragma unroll
    for (int i = 0; i < N; ++i) elements[i] = narrow<T>(values[i]);
    return elements;
  }
}

}  // namespace gpuconv
