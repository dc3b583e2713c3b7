// Index arithmetic.
#pragma once

#include "common/params.h"

namespace gpuconv {

template <class Int>
GPUCONV_DEVICE constexpr Int ceil_div(Int a, Int b) {
  return (a + b - 1) / b;
}

struct Division {
  int quotient, remainder;
};

// Exact for 0 <= n < 2^31.
GPUCONV_DEVICE Division divide(int n, const Divisor& by) {
  const int quotient = (__umulhi(n, by.multiplier) + unsigned(n)) >> by.shift;
  return {quotient, n - quotient * by.value};
}

// Takes the fastest coordinate off a flat index.
GPUCONV_DEVICE int take_coordinate(int& index, const Divisor& size) {
  const Division at = divide(index, size);
  index = at.quotient;
  return at.remainder;
}

template <class T>
GPUCONV_DEVICE T* element(const TensorRef& tensor, int64 n, int64 c, int64 h, int64 w) {
  return static_cast<T*>(tensor.data) + (n * tensor.n + c * tensor.c + h * tensor.h + w * tensor.w);
}

template <class Int>
GPUCONV_DEVICE bool within(Int i, Int size) {
  return i >= 0 && i < size;
}

// The cell that padded coordinate `i` reads. A result outside [0, size) stands for zero.
template <class Int>
GPUCONV_DEVICE Int unpad(Int i, Int size, PaddingMode mode) {
  if (mode == PaddingMode::zeros || within(i, size)) return i;
  if (mode == PaddingMode::reflect) return i < 0 ? -i : 2 * (size - 1) - i;
  if (mode == PaddingMode::replicate) return i < 0 ? 0 : size - 1;
  return i < 0 ? i + size : i - size;
}

}  // namespace gpuconv
