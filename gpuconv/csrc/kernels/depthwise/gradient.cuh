// Writing a block's share of a weight gradient.
#pragma once

#include "common/index.cuh"
#include "common/numbers.cuh"
#include "depthwise/params.h"
#include "ptx/memory.cuh"

namespace gpuconv::depthwise {

GPUCONV_DEVICE float* partial_row(const DepthwiseGradient& gradient, int split) {
  return gradient.partials + int64(split) * gradient.filters * (gradient.rows * gradient.columns + 1);
}

template <class T>
GPUCONV_DEVICE void write_tap(const DepthwiseGradient& gradient, int split, int filter, int r, int s, float sum) {
  if (gradient.partials) {
    store_global(partial_row(gradient, split) + (filter * gradient.rows + r) * gradient.columns + s, sum);
  } else {
    store_global(element<T>(gradient.filter, filter, 0, r, s), narrow<T>(sum));
  }
}

template <class T>
GPUCONV_DEVICE void write_bias(const DepthwiseGradient& gradient, int split, int filter, float sum) {
  if (gradient.partials) {
    store_global(partial_row(gradient, split) + gradient.filters * gradient.rows * gradient.columns + filter, sum);
  } else if (gradient.bias) {
    store_global(static_cast<T*>(gradient.bias) + filter, narrow<T>(sum));
  }
}

}  // namespace gpuconv::depthwise
