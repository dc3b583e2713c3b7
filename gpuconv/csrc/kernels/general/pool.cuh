// Pooling straight from its definition, for any size, stride and type.
#pragma once

#include "common/index.cuh"
#include "common/numbers.cuh"
#include "pool/params.h"

namespace gpuconv {

// One window along one axis. It covers [start, stop) with its padding; its real cells are first, first + dilation, ...
// below `last`.
struct PoolWindow {
  int64 start, stop, first, last;

  GPUCONV_DEVICE PoolWindow(const GeneralPoolAxis& axis, int64 output) {
    if (axis.stride == 0) {
      start = output * axis.inputs / axis.outputs;
      stop = ceil_div((output + 1) * axis.inputs, axis.outputs);
    } else {
      start = output * axis.stride - axis.padding;
      stop = min(start + (axis.taps - 1) * axis.dilation + 1, axis.inputs + axis.padding);
    }
    first = start < 0 ? start + ceil_div(-start, axis.dilation) * axis.dilation : start;
    last = min(stop, axis.inputs);
  }
};

// The outputs [first, last) whose windows reach over one input.
struct PoolReaders {
  int64 first, last;

  GPUCONV_DEVICE PoolReaders(const GeneralPoolAxis& axis, int64 input) {
    if (axis.stride == 0) {
      first = input * axis.outputs / axis.inputs;
      last = ceil_div((input + 1) * axis.outputs, axis.inputs);
    } else {
      first = ceil_div(max(input + axis.padding - (axis.taps - 1) * axis.dilation, int64(0)), axis.stride);
      last = min((input + axis.padding) / axis.stride + 1, axis.outputs);
    }
  }
};

// The element of a (batch, channels, height, width) tensor that this thread owns.
struct PoolThread {
  int64 n, c, h, w;

  GPUCONV_DEVICE PoolThread(int64 channels, int64 height, int64 width) {
    const int64 i = int64(blockIdx.x) * blockDim.x + threadIdx.x, plane = i / width / height;
    n = plane / channels, c = plane % channels, h = i / width % height, w = i % width;
  }
};

GPUCONV_DEVICE int64 pool_divisor(const GeneralPoolParams& p, const PoolWindow& rows, const PoolWindow& columns) {
  if (p.divisor) return p.divisor;
  if (p.count_include_pad) return (rows.stop - rows.start) * (columns.stop - columns.start);
  return (rows.last - rows.first) * (columns.last - columns.first);
}

// The index that names cell (h, w) of a window.
GPUCONV_DEVICE int64 pool_index(const GeneralPoolParams& p, const PoolWindow& rows, const PoolWindow& columns, int64 h,
                                int64 w) {
  if (p.index_kind == PoolIndex::plane) return h * p.columns.inputs + w;
  return (h - rows.start) * ((p.columns.taps - 1) * p.columns.dilation + 1) + (w - columns.start);
}

GPUCONV_DEVICE int64 load_pool_index(const GeneralPoolParams& p, int64 n, int64 c, int64 row, int64 column) {
  if (p.index_kind == PoolIndex::plane) return *element<int64>(p.index, n, c, row, column);
  return *element<unsigned char>(p.index, n, c, row, column);
}

// Calls visit(value, index) on the window's real cells, row by row.
template <class T, class Visit>
GPUCONV_DEVICE void scan_window(const GeneralPoolParams& p, const PoolThread& at, const PoolWindow& rows,
                                const PoolWindow& columns, Visit visit) {
  for (int64 h = rows.first; h < rows.last; h += p.rows.dilation) {
#pragma unroll 1
    for (int64 w = columns.first; w < columns.last; w += p.columns.dilation) {
      visit(widen(*element<T>(p.x, at.n, at.c, h, w)), pool_index(p, rows, columns, h, w));
    }
  }
}

// -inf, or the least value of an integer type.
template <class Value>
GPUCONV_DEVICE Value lowest_value() {
  if constexpr (kSame<Value, float> || kSame<Value, double>) {
    return __uint_as_float(0xff800000u);
  } else {
    return Value(-1) > 0 ? Value(0) : Value(1ull << (8 * sizeof(Value) - 1));
  }
}

// One thread per element of y.
template <class T>
__device__ void general_pool_forward(const GeneralPoolParams& p) {
  using Value = decltype(widen(T{}));
  const PoolThread at(p.channels, p.rows.outputs, p.columns.outputs);
  if (at.n >= p.batch) return;
  const PoolWindow rows(p.rows, at.h), columns(p.columns, at.w);
  Value result = 0;
  if (p.op == PoolOp::avg) {
    // One running sum has to stay accurate over any number of terms. An integer mean rounds toward zero.
    Select<kSame<T, int64>, int64, double> sum = 0;
    scan_window<T>(p, at, rows, columns, [&](Value value, int64) { sum += value; });
    result = sum / pool_divisor(p, rows, columns);
  } else if (p.op == PoolOp::pick) {
    const int64 chosen = load_pool_index(p, at.n, at.c, at.h, at.w);
    scan_window<T>(p, at, rows, columns, [&](Value value, int64 index) { result = index == chosen ? value : result; });
  } else {
    // The first of equal values wins, but the last NaN.
    int64 chosen = pool_index(p, rows, columns, rows.first, columns.first);
    result = lowest_value<Value>();
    scan_window<T>(p, at, rows, columns, [&](Value value, int64 index) {
      if (value > result || value != value) result = value, chosen = index;
    });
    if (p.index_kind == PoolIndex::plane) *element<int64>(p.index, at.n, at.c, at.h, at.w) = chosen;
    if (p.index_kind == PoolIndex::window) *element<unsigned char>(p.index, at.n, at.c, at.h, at.w) = chosen;
  }
  *element<T>(p.y, at.n, at.c, at.h, at.w) = narrow<T>(result);
}

GPUCONV_DEVICE void general_pool_integers(const GeneralPoolParams& p) {
  if (p.integer == PoolInteger::uint8) return general_pool_forward<unsigned char>(p);
  if (p.integer == PoolInteger::int8) return general_pool_forward<signed char>(p);
  if (p.integer == PoolInteger::int16) return general_pool_forward<short>(p);
  if (p.integer == PoolInteger::int32) return general_pool_forward<int>(p);
  general_pool_forward<int64>(p);
}

// One thread per element of x, which gathers from the windows that hold it: there are no atomics.
template <class T>
__device__ void general_pool_backward(const GeneralPoolParams& p) {
  const PoolThread at(p.channels, p.rows.inputs, p.columns.inputs);
  if (at.n >= p.batch) return;
  const PoolReaders down(p.rows, at.h), across(p.columns, at.w);
  double sum = 0;
  for (int64 row = down.first; row < down.last; ++row) {
    for (int64 column = across.first; column < across.last; ++column) {
      const PoolWindow rows(p.rows, row), columns(p.columns, column);
      // A dilated window skips cells. One that misses the image has an index that may equal a skipped cell's.
      if ((at.h - rows.start) % p.rows.dilation || (at.w - columns.start) % p.columns.dilation) continue;
      const double gradient = widen(*element<T>(p.y, at.n, at.c, row, column));
      if (p.op == PoolOp::avg) {
        sum += gradient / pool_divisor(p, rows, columns);
      } else if (load_pool_index(p, at.n, at.c, row, column) == pool_index(p, rows, columns, at.h, at.w)) {
        sum += gradient;
      }
    }
  }
  *element<T>(p.x, at.n, at.c, at.h, at.w) = narrow<T>(sum);
}

}  // namespace gpuconv
