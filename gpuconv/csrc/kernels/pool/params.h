#pragma once

#include "common/params.h"

namespace gpuconv {

// `pick` copies the cell that the index names.
enum class PoolOp { max, avg, pick };

// How max pooling records where each maximum was. `window` is a byte, (h - top) * window width + (w - left), with the
// width including dilation. `plane` is PyTorch's int64, h * W + w.
enum class PoolIndex { none, window, plane };

// Window o holds the cells o * stride - padding + t * dilation, for t below `taps`. A stride of 0 stands for adaptive
// windows, [floor(o * inputs / outputs), ceil((o + 1) * inputs / outputs)), none of which is longer than `taps`.
struct GeneralPoolAxis {
  int64 inputs, outputs, taps, stride, padding, dilation;
};

// In both passes x and y have the shapes of the forward input and output.
struct GeneralPoolParams {
  TensorRef x, y, index;
  int64 batch, channels;
  GeneralPoolAxis rows, columns;
  int64 divisor;  // 0 unless overridden
  int count_include_pad;
  PoolOp op;
  PoolIndex index_kind;
};

}  // namespace gpuconv
