// What every forward kernel does to its sums: bias, residual, activation, rounding.
//
// The activation is a run-time value, so call these from a rolled loop: each call site holds all eight.
#pragma once

#include "common/index.cuh"
#include "common/numbers.cuh"
#include "ptx/memory.cuh"

namespace gpuconv {

// Written with comparisons, since fmin and fmax would drop a NaN.
template <class Value>
GPUCONV_DEVICE Value clamp(Value x, Value low, Value high) {
  return x < low ? low : x > high ? high : x;
}

GPUCONV_DEVICE double sigmoid(double x) { return 1 / (1 + exp(-x)); }
GPUCONV_DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + expf(-x)); }
GPUCONV_DEVICE double normal_cdf(double x) { return 0.5 * (1 + erf(x * 0.7071067811865476)); }
GPUCONV_DEVICE float normal_cdf(float x) { return 0.5f * (1.0f + erff(x * 0.70710678f)); }

template <class Value>
GPUCONV_DEVICE Value hard_sigmoid(Value x) {
  return clamp<Value>(x + 3, 0, 6) * (Value(1) / 6);
}

template <class Value, int N, class Function>
GPUCONV_DEVICE void transform(Pack<Value, N>& values, Function function) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = function(values[i]);
}

template <class Value, int N>
GPUCONV_DEVICE void activate(Pack<Value, N>& values, const Epilogue& epilogue) {
  if (epilogue.activation == Activation::none) return;
  const Value slope = epilogue.negative_slope;
  switch (epilogue.activation) {
    case Activation::relu:
      return transform(values, [](Value x) { return x < 0 ? Value(0) : x; });
    case Activation::relu6:
      return transform(values, [](Value x) { return clamp<Value>(x, 0, 6); });
    case Activation::leaky_relu:
      return transform(values, [=](Value x) { return x > 0 ? x : x * slope; });
    case Activation::silu:
      return transform(values, [](Value x) { return x * sigmoid(x); });
    case Activation::gelu:
      return transform(values, [](Value x) { return x * normal_cdf(x); });
    case Activation::hardswish:
      return transform(values, [](Value x) { return x * hard_sigmoid(x); });
    case Activation::hardsigmoid:
      return transform(values, [](Value x) { return hard_sigmoid(x); });
    default:
      return transform(values, [](Value x) { return sigmoid(x); });
  }
}

// The bias of one output channel; zero without a bias, or where `active` is false.
template <class T>
GPUCONV_DEVICE auto load_bias(const Epilogue& epilogue, int64 channel, bool active = true) {
  return widen(load_global<T>(static_cast<const T*>(epilogue.bias) + channel, active && epilogue.bias));
}

// Finishes N adjacent outputs, whose sums hold their bias already, and stores them `offset` elements into `output`.
// The residual must have the output's strides and alignment.
template <class T, int N>
GPUCONV_DEVICE void store_outputs(Pack<float, N> sums, const Epilogue& epilogue, void* output, int64 offset,
                                  bool active = true) {
  if (epilogue.residual.data) {
    const auto residual = widen_all(load_global<Pack<T, N>>(static_cast<T*>(epilogue.residual.data) + offset, active));
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += residual[i];
  }
  activate(sums, epilogue);
  store_global(static_cast<T*>(output) + offset, narrow_all<T>(sums), active);
}

// One finished output whose sum holds its bias already, for a residual of any strides.
template <class T, class Value>
GPUCONV_DEVICE Value finish_output(Value sum, const Epilogue& epilogue, int64 n, int64 c, int64 h, int64 w) {
  Pack<Value, 1> value = {sum};
  if (epilogue.residual.data) value[0] += widen(*element<T>(epilogue.residual, n, c, h, w));
  activate(value, epilogue);
  return value[0];
}

// The larger value, or NaN if either is.
template <class Value>
GPUCONV_DEVICE Value max_or_nan(Value best, Value x) {
  return x > best || x != x ? x : best;
}

}  // namespace gpuconv
