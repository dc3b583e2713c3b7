// Tensor-core products in every precision: float16, bfloat16, TF32, and strict float32 as three TF32 products.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/mma.cuh"

namespace gpuconv {

constexpr float kLargestTf32 = 0x1.ffcp127f, kLargestFloat = 0x1.fffffep127f;

// Tensor cores ignore a TF32 operand's low 13 bits, so adding half their weight rounds it to nearest. Unlike cvt.rna,
// this keeps the largest floats finite.
GPUCONV_DEVICE unsigned round_tf32(unsigned bits) {
  return fabsf(__uint_as_float(bits)) < kLargestTf32 ? bits + 0x1000 : bits;
}

// x = high + low, where high is exact in TF32. It is also always finite, so that an infinity meets only the other
// operand's high part, and never a low part that is zero or has the opposite sign.
struct SplitFloat {
  unsigned high, low;
};

GPUCONV_DEVICE SplitFloat split_float(unsigned bits) {
  const float x = __uint_as_float(bits);
  const float magnitude = fabsf(x) <= kLargestFloat ? fminf(fabsf(x), kLargestTf32) : 1.0f;
  const unsigned high = ((__float_as_uint(magnitude) + 0x1000) & 0x7fffe000) | (bits & 0x80000000);
  return {high, __float_as_uint(x - __uint_as_float(high))};
}

template <class T, bool kStrict = false>
struct TensorMath {
  static_assert(!kStrict || kSame<T, float>);
  using Element = T;
  static constexpr int kDepth = 32 / sizeof(T);  // Terms per product.
  static constexpr bool kSplits = kStrict;

  // Four registers: a 16-row fragment of A, or two 8-column fragments of B. Only strict float32 uses `low`.
  struct Fragment {
    Chunk high, low;
  };

  static GPUCONV_DEVICE Fragment prepare(const Chunk& raw) {
    Fragment fragment = {raw, {}};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kStrict) {
        const SplitFloat parts = split_float(raw[i]);
        fragment.high[i] = parts.high;
        fragment.low[i] = parts.low;
      } else if constexpr (kSame<T, float>) {
        fragment.high[i] = round_tf32(raw[i]);
      }
    }
    return fragment;
  }

  // sum += a b, for the fragment of B in registers 2 half and 2 half + 1.
  static GPUCONV_DEVICE void multiply(float (&sum)[4], const Fragment& a, const Fragment& b, int half) {
    const int first = 2 * half, second = first + 1;
    if constexpr (kStrict) {
      // Tensor cores truncate as they accumulate, so the running sum is kept outside them.
      float product[4] = {};
      mma<T>(product, a.low, b.high[first], b.high[second]);
      mma<T>(product, a.high, b.low[first], b.low[second]);
      mma<T>(product, a.high, b.high[first], b.high[second]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sum[i] += product[i];
    } else {
      mma<T>(sum, a.high, b.high[first], b.high[second]);
    }
  }
};

}  // namespace gpuconv
