#pragma once

#include "common/params.h"

namespace gpuconv {

// One spatial axis: output o and tap t meet at input o * stride + t * dilation - padding.
struct GeneralConvAxis {
  int64 inputs, outputs, taps, stride, padding, dilation;
};

// In every pass x, w and y have the shapes of the forward input, filter and output.
struct GeneralConvParams {
  TensorRef x, w, y;
  Epilogue epilogue;
  void* bias_gradient;
  int64 batch, groups, group_inputs, group_outputs;
  GeneralConvAxis rows, columns;
  PaddingMode padding_mode;
  int pool;  // The side of a max-pooling window over the forward result; 1 for none.
};

}  // namespace gpuconv
