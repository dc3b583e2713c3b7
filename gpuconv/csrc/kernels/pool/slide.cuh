// The common windows, 2x2 and 3x3, with their sizes known at compile time.
//
// A thread walks down a strip of `kColumns` windows, `kRows` steps at a time, and keeps in registers the rows that
// consecutive windows share. It never branches on padding: it reads the nearest real cell, which a maximum ignores and
// a sum masks. A step is a window in the forward pass, and in the backward pass a stride-by-stride block of x.
#pragma once

#include "pool/cells.cuh"

namespace gpuconv::pool {

// The unusual form of a pass has int64 indices, or averages whose divisor differs from window to window.
template <int kTapsValue, int kStrideValue, bool kUnusual = false>
struct Shape {
  static constexpr int kTaps = kTapsValue, kStride = kStrideValue, kOverlap = kTaps - kStride;
  static constexpr bool kUneven = kUnusual;
  using Index = Select<kUnusual, int64, unsigned char>;

  static GPUCONV_DEVICE Range window(const PoolAxis& axis, int step) {
    return {step * kStride - axis.padding, step * kStride - axis.padding + kTaps};
  }
};

// A shape, with the steps down, steps across and channels that a thread takes at a time.
template <class Window, int kRowsValue, int kColumnsValue, int kVectorValue>
struct Walk : Window {
  static constexpr int kRows = kRowsValue, kColumns = kColumnsValue, kVector = kVectorValue;
};

// What one thread does: these steps down, from this step across. It may read `readable` and writes within `writable`.
// In global memory a strip is `kRows` steps at most, so that there is no loop.
struct Strip {
  Range steps;
  int column;
  Region readable, writable;
};

// N adjacent columns of a plane, each replaced by the nearest of `real`.
template <int N>
struct Columns {
  unsigned offsets[N], masks[N];
  int nearest[N];

  template <bool kShared>
  GPUCONV_DEVICE Columns(const Cells<kShared>& cells, int first, Range real) {
#pragma unroll
    for (int j = 0; j < N; ++j) {
      nearest[j] = real.nearest(first + j);
      offsets[j] = cells.column(nearest[j]);
      masks[j] = mask_of(nearest[j] == first + j);
    }
  }
};

template <class T, template <class, int> class Reducer>
struct SlideForward {
  static constexpr bool kBackward = false, kIndexed = Reducer<T, 1>::kLocates, kAverages = Reducer<T, 1>::kSums;
  using Element = T;

  template <class W, bool kShared>
  static GPUCONV_DEVICE void run(const PoolWindows& p, const Operands<kShared>& io, const Strip& strip) {
    constexpr int V = W::kVector, kAdvance = W::kRows * W::kStride, kWidth = W::kColumns * W::kStride + W::kOverlap;
    using State = Reducer<T, V>;
    const int left = W::window(p.columns, strip.column).first;
    const Columns<kWidth> from(io.source, left, strip.readable.columns);
    unsigned values[W::kColumns], indices[W::kColumns];
    float weights[W::kColumns];
#pragma unroll
    for (int q = 0; q < W::kColumns; ++q) {
      values[q] = io.target.column(strip.column + q), indices[q] = io.index.column(strip.column + q);
      weights[q] = W::kUneven ? uneven_weight<T>(p.columns, W::window(p.columns, strip.column + q)) : 1.0f;
    }

    // Input rows as loaded, and reduced across the strip's windows. Positions count from the strip's first row.
    Pack<T, V> loaded[W::kOverlap + kAdvance][kWidth];
    struct {
      State at[W::kColumns];
    } rows[W::kOverlap + kAdvance];
    const int top = W::window(p.rows, strip.steps.first).first;
    const auto load = [&](int i, int row) {
      const int h = strip.readable.rows.nearest(row);
      const unsigned row_mask = mask_of(h == row);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const unsigned mask = kAverages ? row_mask & from.masks[j] : ~0u;
        loaded[i][j] = io.source.template load<Pack<T, V>>(io.source.in_column(from.offsets[j], h), mask);
      }
    };
    const auto reduce_across = [&](int i, int row) {
      const auto cell = [&](int j) { return State::of(loaded[i][j], from.nearest[j] - left); };
#pragma unroll
      for (int q = 0; q < W::kColumns; ++q) {
        const State across = reduce<W::kTaps>([&](int s) { return cell(q * W::kStride + s); }, q);
        rows[i].at[q] = across.moved((strip.readable.rows.nearest(row) - top) * W::kTaps);
      }
    };
    // From global memory, no load may wait behind arithmetic on another.
    constexpr int kEarly = kShared ? W::kOverlap : 0;
#pragma unroll
    for (int i = 0; i < W::kOverlap; ++i) load(i, top + i);
#pragma unroll
    for (int i = 0; i < kEarly; ++i) reduce_across(i, top + i);
    int step = strip.steps.first;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = W::kOverlap; i < W::kOverlap + kAdvance; ++i) load(i, W::window(p.rows, step).first + i);
#pragma unroll
      for (int i = kEarly; i < W::kOverlap + kAdvance; ++i) reduce_across(i, W::window(p.rows, step).first + i);
#pragma unroll
      for (int r = 0; r < W::kRows; ++r, ++step) {
        const Range window = W::window(p.rows, step);
        const float weight = W::kUneven ? uneven_weight<T>(p.rows, window) : even_weight<T>(p.rows);
#pragma unroll
        for (int q = 0; q < W::kColumns; ++q) {
          const State state = reduce<W::kTaps>([&](int i) { return rows[r * W::kStride + i].at[q]; }, r);
          const bool active =
              (r == 0 || step < strip.steps.end) && (q == 0 || strip.column + q < strip.writable.columns.end);
          io.target.template store_result<T, V>(io.target.in_column(values[q], step), state, weight * weights[q],
                                                active);
          if constexpr (kIndexed) {
            const State from_corner = state.moved((top - window.first) * W::kTaps - q * W::kStride);
            io.index.template store_index<typename W::Index>(io.index.in_column(indices[q], step), from_corner, p,
                                                             window.first, left + q * W::kStride, active);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < W::kOverlap; ++i) rows[i] = rows[kAdvance + i];
    } while (kShared && step < strip.steps.end);
  }

  // With stride 1, all parts of an even window but its first also begin the next one. Grouping them merges them once.
  template <int kTaps, class Part>
  static GPUCONV_DEVICE auto reduce(Part part, int window) {
    if constexpr (kTaps == 1) return part(0);
    const int first = window % 2 ? 0 : 1;
    auto common = part(first);
#pragma unroll
    for (int i = 1; i < kTaps - 1; ++i) common.merge(part(first + i));
    return first ? merged(part(0), common) : merged(common, part(kTaps - 1));
  }
};

// Step t completes the block of x at the corner of window t, which that window and the `kOverlap` before it reach.
template <class T, bool kMaximum>
struct SlideBackward {
  static constexpr bool kBackward = true, kIndexed = kMaximum, kAverages = !kMaximum;
  using Element = T;

  // One row of the windows that reach the strip, as loaded.
  template <class W>
  struct Row {
    Pack<T, W::kVector> gradients[W::kOverlap + W::kColumns];
    Pack<typename W::Index, W::kVector> indices[W::kOverlap + W::kColumns];
    Range window;
  };

  // The rows of x that the newest row of windows covers; the first `kOverlap` hold what earlier windows sent.
  template <class W>
  using Sums = Sum<T, W::kVector>[W::kTaps][W::kColumns * W::kStride];

  // Each column of x takes the sum of the windows that cover it, and every row of the windows gets that sum.
  template <class W>
  static GPUCONV_DEVICE void add_averages(Sums<W>& sums, const PoolWindows& p, const Row<W>& row, const float* shares) {
    using State = Sum<T, W::kVector>;
    const float share = W::kUneven ? uneven_share(p.rows, row.window) : p.rows.reciprocal;
    const auto gradient = [&](int q) { return State::of(row.gradients[q], 0).scaled(shares[q]); };
#pragma unroll
    for (int j = 0; j < W::kColumns * W::kStride; ++j) {
      State across = gradient(W::kOverlap + j / W::kStride);
#pragma unroll
      for (int s = j % W::kStride + W::kStride; s < W::kTaps; s += W::kStride) {
        across.merge(gradient(W::kOverlap + (j - s) / W::kStride));
      }
      across = across.scaled(share);
#pragma unroll
      for (int r = 0; r < W::kTaps; ++r) sums[r][j] = r < W::kOverlap ? merged(sums[r][j], across) : across;
    }
  }

  // Registers cannot be indexed, so each cell compares the window's index with its own.
  template <class W>
  static GPUCONV_DEVICE void add_maxima(Sums<W>& sums, const PoolWindows& p, const Row<W>& row, int left) {
    constexpr bool kPlane = sizeof(typename W::Index) == 8;
#pragma unroll
    for (int q = 0; q < W::kOverlap + W::kColumns; ++q) {
      const Pack<float, W::kVector> gradients = widen_all(row.gradients[q]);
#pragma unroll
      for (int tap = 0; tap < W::kTaps * W::kTaps; ++tap) {
        const int r = tap / W::kTaps, s = tap % W::kTaps, j = (q - W::kOverlap) * W::kStride + s;
        if (j < 0 || j >= W::kColumns * W::kStride) continue;
        const int index = kPlane ? (row.window.first + r) * p.columns.inputs + left + j : tap;
        const bool first = r >= W::kOverlap && s >= W::kOverlap;  // No earlier window holds this cell.
#pragma unroll
        for (int i = 0; i < W::kVector; ++i) {
          float& sum = sums[r][j].values[i];
          sum = int(row.indices[q][i]) == index ? (first ? gradients[i] : sum + gradients[i]) : (first ? 0.0f : sum);
        }
      }
    }
  }

  template <class W, bool kShared>
  static GPUCONV_DEVICE void run(const PoolWindows& p, const Operands<kShared>& io, const Strip& strip) {
    constexpr int V = W::kVector, kWindows = W::kOverlap + W::kColumns, kWidth = W::kColumns * W::kStride;
    const int left = W::window(p.columns, strip.column).first;
    const Columns<kWindows> gradients(io.source, strip.column - W::kOverlap, strip.readable.columns);
    const Columns<kWindows> indices(io.index, strip.column - W::kOverlap, strip.readable.columns);
    float shares[kWindows];
#pragma unroll
    for (int q = 0; q < kWindows; ++q) {
      shares[q] = W::kUneven ? uneven_share(p.columns, W::window(p.columns, gradients.nearest[q])) : 1.0f;
    }
    const unsigned target = io.target.column(left);
    const auto load = [&](int step) {
      const int h = strip.readable.rows.nearest(step);
      const unsigned row_mask = mask_of(h == step);
      Row<W> row;
      row.window = W::window(p.rows, h);
#pragma unroll
      for (int q = 0; q < kWindows; ++q) {
        const unsigned offset = io.source.in_column(gradients.offsets[q], h);
        row.gradients[q] = io.source.template load<Pack<T, V>>(offset, row_mask & gradients.masks[q]);
        if constexpr (kMaximum) {
          row.indices[q] =
              io.index.template load<Pack<typename W::Index, V>>(io.index.in_column(indices.offsets[q], h));
        }
      }
      return row;
    };
    Sums<W> sums = {};
    const auto add = [&](const Row<W>& row) {
#pragma unroll
      for (int i = 0; i < W::kOverlap * kWidth; ++i)
        sums[i / kWidth][i % kWidth] = sums[i / kWidth + W::kStride][i % kWidth];
      kMaximum ? add_maxima<W>(sums, p, row, left) : add_averages<W>(sums, p, row, shares);
    };
    int step = strip.steps.first;
    Row<W> earlier[W::kOverlap + 1];
#pragma unroll
    for (int i = 0; i < W::kOverlap; ++i) earlier[i] = load(step - W::kOverlap + i);
    const auto add_earlier = [&] {
#pragma unroll
      for (int i = 0; i < W::kOverlap; ++i) add(earlier[i]);
    };
    if (kShared) add_earlier();
#pragma unroll 1
    do {
      Row<W> rows[W::kRows];
#pragma unroll
      for (int i = 0; i < W::kRows; ++i) rows[i] = load(step + i);
      if (!kShared) add_earlier();  // only now, so that no load waits behind arithmetic on another
#pragma unroll
      for (int i = 0; i < W::kRows; ++i, ++step) {
        add(rows[i]);
#pragma unroll
        for (int r = 0; r < W::kStride; ++r) {
          const int h = W::window(p.rows, step).first + r;
          const bool row_active = strip.writable.rows.holds(h) && (i == 0 || step < strip.steps.end);
#pragma unroll
          for (int j = 0; j < kWidth; ++j) {
            io.target.template store_rounded<T>(io.target.in_row(io.target.in_column(target, h), j), sums[r][j].values,
                                                row_active && strip.writable.columns.holds(left + j));
          }
        }
      }
    } while (kShared && step < strip.steps.end);
  }
};

// Calls run(Shape) for the problem's window. Windows of one cell are what adaptive averaging to the input's own size
// has. int64 indices are for unpooling, which goes with 2x2.
template <class Pass, class Run>
GPUCONV_DEVICE void with_shape(const PoolWindows& p, Run run) {
  const bool pairs = p.rows.taps == 2, strided = p.rows.stride == 2;
  if constexpr (Pass::kAverages) {
    if (p.rows.taps == 1) return run(Shape<1, 1>{});
    if (p.rows.count == 0) {
      return pairs ? run(Shape<2, 2, true>{}) : strided ? run(Shape<3, 2, true>{}) : run(Shape<3, 1, true>{});
    }
  }
  if constexpr (Pass::kIndexed) {
    if (p.index_kind == PoolIndex::plane) return run(Shape<2, 2, true>{});
  }
  pairs ? run(Shape<2, 2>{}) : strided ? run(Shape<3, 2>{}) : run(Shape<3, 1>{});
}

// The first step that has anything to write. The padding is at most 1.
template <class Pass>
GPUCONV_DEVICE int first_step(const PoolAxis& axis) {
  return Pass::kBackward && axis.stride == 1 ? axis.padding : 0;
}

}  // namespace gpuconv::pool
