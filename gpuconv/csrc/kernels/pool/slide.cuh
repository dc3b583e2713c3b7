// The common windows, 2x2 and 3x3, with their sizes known at compile time.
//
// A thread walks down a strip of `kColumns` windows, `kRows` steps at a time, and keeps in registers the rows that
// consecutive windows share. It never branches on padding: it reads the nearest real cell, which a maximum ignores and
// a sum masks. A step is a window in the forward pass, and in the backward pass a stride-by-stride block of x.
#pragma once

#include "pool/cells.cuh"

namespace gpuconv::pool {

template <int kTapsValue, int kStrideValue, int kRowsValue, int kColumnsValue>
struct Walk {
  static constexpr int kTaps = kTapsValue, kStride = kStrideValue, kRows = kRowsValue, kColumns = kColumnsValue;
  static constexpr int kOverlap = kTaps - kStride;

  static GPUCONV_DEVICE Range window(const PoolAxis& axis, int step) {
    return {step * kStride - axis.padding, step * kStride - axis.padding + kTaps};
  }
};

// What one thread does: these steps down, from this step across. It may read `readable` and writes within `writable`.
struct Strip {
  Range steps;
  int column;
  Region readable, writable;
};

template <class T, template <class, int> class Reducer>
struct SlideForward {
  static constexpr bool kBackward = false, kIndexed = Reducer<T, 1>::kLocates, kAverages = Reducer<T, 1>::kSums;
  using Element = T;

  // One input row, reduced across each of the strip's windows. Positions count from the strip's corner.
  template <class W, int V, class Source, class State>
  static GPUCONV_DEVICE void reduce_row(State* windows, const Source& x, const Region& real, int row, int top, int left) {
    constexpr int kWidth = W::kColumns * W::kStride + W::kOverlap;
    const int h = real.rows.nearest(row);
    State cells[kWidth];
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      const int w = real.columns.nearest(left + j);
      const auto loaded = x.template load<Pack<T, V>>(h, w);
      cells[j] = State::of(zero_unless(!State::kSums || (h == row && w == left + j), loaded), w - left);
    }
#pragma unroll
    for (int q = 0; q < W::kColumns; ++q) {
      State state = cells[q * W::kStride];
#pragma unroll
      for (int s = 1; s < W::kTaps; ++s) state.merge(cells[q * W::kStride + s]);
      windows[q] = state.moved((h - top) * W::kTaps - q * W::kStride);
    }
  }

  template <class W, int V, class Index, bool kShared>
  static GPUCONV_DEVICE void run(const PoolWindows& p, const Operands<kShared>& io, const Strip& strip) {
    using State = Reducer<T, V>;
    constexpr int kAdvance = W::kRows * W::kStride;
    const int top = W::window(p.rows, strip.steps.first).first, left = W::window(p.columns, strip.column).first;
    float weights[W::kColumns];
#pragma unroll
    for (int q = 0; q < W::kColumns; ++q) weights[q] = weight_of<T>(p.columns, W::window(p.columns, strip.column + q));
    struct {
      State at[W::kColumns];
    } rows[W::kOverlap + kAdvance];
    const auto load = [&](int i, int row) { reduce_row<W, V>(rows[i].at, io.source, strip.readable, row, top, left); };
#pragma unroll
    for (int i = 0; i < W::kOverlap; ++i) load(i, top + i);
    int step = strip.steps.first;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = W::kOverlap; i < W::kOverlap + kAdvance; ++i) load(i, W::window(p.rows, step).first + i);
#pragma unroll
      for (int r = 0; r < W::kRows; ++r, ++step) {
        const Range window = W::window(p.rows, step);
        const float weight = weight_of<T>(p.rows, window);
#pragma unroll
        for (int q = 0; q < W::kColumns; ++q) {
          State state = rows[r * W::kStride].at[q];
#pragma unroll
          for (int i = 1; i < W::kTaps; ++i) state.merge(rows[r * W::kStride + i].at[q]);
          const int column = strip.column + q;
          const bool active = (r == 0 || step < strip.steps.end) && (q == 0 || column < strip.writable.columns.end);
          io.target.store(step, column, result_of(state, weight * weights[q]), active);
          if constexpr (State::kLocates) {
            state = state.moved((top - window.first) * W::kTaps);
            io.index.store(step, column, index_of<Index>(state, p, window.first, left + q * W::kStride), active);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < W::kOverlap; ++i) rows[i] = rows[kAdvance + i];
    } while (kShared && step < strip.steps.end);
  }
};

// One row of the windows that reach a strip's columns of x, the first `kOverlap` of them from the left.
// add_to(sum, r, j) adds what they send to their row r, in the strip's column j.
template <class T, class W, int V, class Index>
struct AverageGradients {
  Sum<T, V> columns[W::kColumns * W::kStride];

  template <class Io>
  GPUCONV_DEVICE void load(const PoolWindows& p, const Io& io, const Region& real, int row, int first) {
    const int h = real.rows.nearest(row);
    Sum<T, V> shares[W::kOverlap + W::kColumns];
#pragma unroll
    for (int q = 0; q < W::kOverlap + W::kColumns; ++q) {
      const int w = real.columns.nearest(first + q);
      const auto gradient = zero_unless(h == row && w == first + q, io.source.template load<Pack<T, V>>(h, w));
      shares[q] = Sum<T, V>::of(gradient, 0).scaled(reciprocal_of(p.columns, W::window(p.columns, w)));
    }
    const float share = reciprocal_of(p.rows, W::window(p.rows, h));
#pragma unroll
    for (int j = 0; j < W::kColumns * W::kStride; ++j) {
      Sum<T, V> sum = shares[W::kOverlap + j / W::kStride];
#pragma unroll
      for (int back = 1; j % W::kStride + back * W::kStride < W::kTaps; ++back) {
        sum.merge(shares[W::kOverlap + j / W::kStride - back]);
      }
      columns[j] = sum.scaled(share);
    }
  }

  // Adding to -0 changes nothing, so the compiler drops the first addition.
  static GPUCONV_DEVICE float zero() { return -0.0f; }
  GPUCONV_DEVICE void add_to(Sum<T, V>& sum, int, int j) const { sum.merge(columns[j]); }
};

template <class T, class W, int V, class Index>
struct MaximumGradients {
  static constexpr int kWindows = W::kOverlap + W::kColumns;
  Pack<float, V> gradients[kWindows];
  Pack<int, V> chosen[kWindows];  // counted from the window's corner
  int width;

  template <class Io>
  GPUCONV_DEVICE void load(const PoolWindows& p, const Io& io, const Region& real, int row, int first) {
    const int h = real.rows.nearest(row);
    width = sizeof(Index) == 1 ? W::kTaps : p.columns.inputs;
#pragma unroll
    for (int q = 0; q < kWindows; ++q) {
      const int w = real.columns.nearest(first + q);
      gradients[q] = widen_all(zero_unless(h == row && w == first + q, io.source.template load<Pack<T, V>>(h, w)));
      const auto indices = io.index.template load<Pack<Index, V>>(h, w);
      const int corner = sizeof(Index) == 1 ? 0 : W::window(p.rows, h).first * width + W::window(p.columns, w).first;
#pragma unroll
      for (int i = 0; i < V; ++i) chosen[q][i] = int(indices[i]) - corner;
    }
  }

  static GPUCONV_DEVICE float zero() { return 0.0f; }
  GPUCONV_DEVICE void add_to(Sum<T, V>& sum, int r, int j) const {
#pragma unroll
    for (int back = 0; j % W::kStride + back * W::kStride < W::kTaps; ++back) {
      const int q = W::kOverlap + j / W::kStride - back, s = j % W::kStride + back * W::kStride;
#pragma unroll
      for (int i = 0; i < V; ++i) {
        if (chosen[q][i] == r * width + s) sum.values[i] += gradients[q][i];
      }
    }
  }
};

// Step t is the block of x at the corner of window t, which that window and the `kOverlap` before it reach.
template <class T, bool kMaximum>
struct SlideBackward {
  static constexpr bool kBackward = true, kIndexed = kMaximum, kAverages = !kMaximum;
  using Element = T;

  template <class W, int V, class Index, bool kShared>
  static GPUCONV_DEVICE void run(const PoolWindows& p, const Operands<kShared>& io, const Strip& strip) {
    using Row = Select<kMaximum, MaximumGradients<T, W, V, Index>, AverageGradients<T, W, V, Index>>;
    const int left = W::window(p.columns, strip.column).first;
    int step = strip.steps.first;
    Row rows[W::kOverlap + W::kRows];
    const auto load = [&](int i) {
      rows[i].load(p, io, strip.readable, step + i - W::kOverlap, strip.column - W::kOverlap);
    };
#pragma unroll
    for (int i = 0; i < W::kOverlap; ++i) load(i);
#pragma unroll 1
    do {
#pragma unroll
      for (int i = W::kOverlap; i < W::kOverlap + W::kRows; ++i) load(i);
#pragma unroll
      for (int i = 0; i < W::kRows * W::kStride; ++i) {
        const int h = W::window(p.rows, step).first + i;
        const bool row_active = strip.writable.rows.holds(h) && (i < W::kStride || step + i / W::kStride < strip.steps.end);
#pragma unroll
        for (int j = 0; j < W::kColumns * W::kStride; ++j) {
          Sum<T, V> sum;
#pragma unroll
          for (int v = 0; v < V; ++v) sum.values[v] = Row::zero();
#pragma unroll
          for (int back = 0; i % W::kStride + back * W::kStride < W::kTaps; ++back) {
            rows[W::kOverlap + i / W::kStride - back].add_to(sum, i % W::kStride + back * W::kStride, j);
          }
          io.target.store(h, left + j, narrow_all<T>(sum.values), row_active && strip.writable.columns.holds(left + j));
        }
      }
#pragma unroll
      for (int i = 0; i < W::kOverlap; ++i) rows[i] = rows[W::kRows + i];
      step += W::kRows;
    } while (kShared && step < strip.steps.end);
  }
};

// Runs Kernel::run<Pass, taps, stride, index type> for the problem's window. Windows of one cell are what adaptive
// averaging to the input's own size has; int64 indices are for unpooling, which goes with 2x2.
template <class Kernel, class Pass, class Params>
GPUCONV_DEVICE void slide(const Params& p, const PoolWindows& windows) {
  if constexpr (Pass::kAverages) {
    if (windows.rows.taps == 1) return Kernel::template run<Pass, 1, 1, unsigned char>(p);
  }
  if constexpr (Pass::kIndexed) {
    if (windows.index_kind == PoolIndex::plane) return Kernel::template run<Pass, 2, 2, int64>(p);
  }
  if (windows.rows.taps == 2) return Kernel::template run<Pass, 2, 2, unsigned char>(p);
  if (windows.rows.stride == 2) return Kernel::template run<Pass, 3, 2, unsigned char>(p);
  Kernel::template run<Pass, 3, 1, unsigned char>(p);
}

// The first step that has anything to write.
template <class Pass, class W>
GPUCONV_DEVICE int first_step(const PoolAxis& axis) {
  return Pass::kBackward ? axis.padding / W::kStride : 0;
}

}  // namespace gpuconv::pool
