// The gradient of max pooling over any window, at a cost that does not depend on the window's size.
//
// Windows in one column of y that chose the same row of x chose the same cell, since each holds the other's choice. So
// one pass sums each column of y by chosen row, and another sums each row of those by chosen column. A thread owns the
// whole line that it adds into, in shared memory: there are no atomics, and the order is fixed.
#pragma once

#include "pool/staging.cuh"

namespace gpuconv::pool {

// A gradient on its way to a cell of x.
struct Routed {
  float gradient;
  int row, column;
};

struct alignas(8) RowGradient {
  float sum;
  int column;
};

// Calls add(load(i)) in order. Loads go in batches, since the compiler cannot move one above a store to shared memory.
template <class Load, class Add>
GPUCONV_DEVICE void walk_line(Range line, Load load, Add add) {
  constexpr int kBatch = 4;
#pragma unroll 1
  for (int first = line.first; first < line.end; first += kBatch) {
    decltype(load(0)) batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = load(min(first + i, line.end - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) add(batch[i], first + i < line.end);
  }
}

template <int kThreads>
GPUCONV_DEVICE void clear(const PoolScratch& array) {
  for (int at = 16 * threadIdx.x; at < array.bytes; at += 16 * kThreads) {
    store_shared(dynamic_shared() + array.offset + at, Chunk{});
  }
}

template <class T, int kThreads>
__device__ void route(const PoolRouteParams& p) {
  const PoolAxis &rows = p.staged.windows.rows, &columns = p.staged.windows.columns;
  const Box tile = block_tile(p.staged.tiling);
  const Region x = {tile.rows, tile.columns};
  const Region y = {covering(rows, x.rows).clipped(rows.outputs),
                    covering(columns, x.columns).clipped(columns.outputs)};
  const Staged<T, kThreads> gradients(p.staged.source, tile, y), target(p.staged.target, tile, x);
  const Staged<unsigned char, kThreads> indices(p.staged.index, tile, y);
  const auto between = [&](Item item) {
    return shared_cells(p.between, p.between.offset, {x.rows, y.columns}, item, sizeof(RowGradient));
  };
  const auto sums = [&](Item item) { return shared_cells(p.sums, p.sums.offset, x, item, sizeof(float)); };
  const bool plane = p.staged.windows.index_kind == PoolIndex::plane;
  // Where an index counts from.
  const auto corner = [&](const PoolAxis& axis, int window) {
    return plane ? 0 : covered(axis, {window, window + 1}).first;
  };
  const auto top = [&](int window) { return dynamic_shared() + p.tops + (window - y.rows.first) * int(sizeof(int)); };
  gradients.load();
  indices.load();
  clear<kThreads>(p.between);
  for (int i = y.rows.first + threadIdx.x; i < y.rows.end; i += kThreads) store_shared(top(i), corner(rows, i));
  wait_for_tiles();

  for_each_item<kThreads>(p.window_columns, tile, 1, [&](Item item) {
    const int q = y.columns.first + item.column;
    if (q >= y.columns.end) return;
    const Cells<true> gradient = gradients.cells(item), index = indices.cells(item), to = between(item);
    const unsigned gradient_column = gradient.column(q), index_column = index.column(q), to_column = to.column(q);
    const int left = corner(columns, q);
    const auto load = [&](int window) {
      const unsigned at = index.in_column(index_column, window);  // An int64's low half holds all of it.
      const auto [r, s] = divide(plane ? index.load<int>(at) : index.load<unsigned char>(at), p.index_width);
      return Routed{widen(gradient.load<T>(gradient.in_column(gradient_column, window))),
                    load_shared<int>(top(window)) + r, left + s};
    };
    walk_line(y.rows, load, [&](const Routed& next, bool real) {
      const unsigned at = to.in_column(to_column, x.rows.nearest(next.row));
      to.store(at, RowGradient{to.load<float>(at) + next.gradient, next.column}, real && x.rows.holds(next.row));
    });
  });
  __syncthreads();  // The columns are summed, and the sums may overwrite the staged tiles.
  clear<kThreads>(p.sums);
  __syncthreads();  // The sums are zero.

  for_each_item<kThreads>(p.rows, tile, 1, [&](Item item) {
    const int h = x.rows.first + item.row;
    if (h >= x.rows.end) return;
    const Cells<true> from = between(item), to = sums(item);
    const unsigned from_row = from.row(h), to_row = to.row(h);
    const auto load = [&](int q) { return from.load<RowGradient>(from.in_row(from_row, q)); };
    walk_line(y.columns, load, [&](const RowGradient& next, bool real) {
      const unsigned at = to.in_row(to_row, x.columns.nearest(next.column));
      to.store(at, to.load<float>(at) + next.sum, real && x.columns.holds(next.column));
    });
  });
  __syncthreads();  // The rows are summed, and the results may overwrite the first pass's.

  for_each_item<kThreads>(p.columns, tile, 1, [&](Item item) {
    const int w = x.columns.first + item.column;
    if (w >= x.columns.end) return;
    const Cells<true> from = sums(item), to = target.cells(item);
    const unsigned from_column = from.column(w), to_column = to.column(w);
#pragma unroll 4
    for (int h = x.rows.first; h < x.rows.end; ++h) {
      to.store_rounded<T>(to.in_column(to_column, h), from.load<Pack<float, 1>>(from.in_column(from_column, h)));
    }
  });
  __syncthreads();  // Every result is in shared memory.
  target.store();
}

}  // namespace gpuconv::pool
