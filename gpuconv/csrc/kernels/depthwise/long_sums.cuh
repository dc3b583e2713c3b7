// Sums of any number of terms.
//
// A running float32 sum of n like terms is off by up to n / 5 units in the last place. A 16-bit result hides that. For
// a float32 one, terms go to `recent`, and move a few dozen at a time into `settled`. What that addition
// rounds away stays in `recent` (Kahan), so the error does not grow with the number of terms.
#pragma once

#include "common/tensor_math.cuh"

namespace gpuconv::depthwise {

constexpr int kRecentTerms = 42;  // They cost at most 8 units.

template <class T, int kCount>
struct LongSums {
  static constexpr bool kSettles = kSame<T, float>;
  float recent[kCount] = {}, settled[kCount] = {};
  int terms = 0;

  // To be called before each sum takes up to `count` more terms.
  GPUCONV_DEVICE void expect(int count) {
    if (!kSettles || (terms += count) <= kRecentTerms) return;
    terms = count;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float sum = settled[i] + recent[i], lost = recent[i] - (sum - settled[i]);
      recent[i] = fabsf(sum) <= kLargestFloat ? lost : 0;  // An infinity must not turn into NaN.
      settled[i] = sum;
    }
  }

  GPUCONV_DEVICE float total(int i) const { return kSettles ? settled[i] + recent[i] : recent[i]; }
};

}  // namespace gpuconv::depthwise
