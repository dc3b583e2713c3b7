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

template <class T, class Index, int kThreads>
GPUCONV_DEVICE void route_tile(const PoolRouteParams& p) {
  const PoolAxis &rows = p.staged.windows.rows, &columns = p.staged.windows.columns;
  const Box tile = block_tile(p.staged.tiling);
  const Region x = {tile.rows, tile.columns};
  const Region y = {covering(rows, x.rows).clipped(rows.outputs), covering(columns, x.columns).clipped(columns.outputs)};
  const Staged<T, kThreads> gradients(p.staged.source, tile, y), target(p.staged.target, tile, x);
  const Staged<Index, kThreads> indices(p.staged.index, tile, y);
  const auto between = [&](Item item) {
    return shared_cells(p.between, p.between.offset, {x.rows, y.columns}, item, sizeof(RowGradient));
  };
  const auto sums = [&](Item item) { return shared_cells(p.sums, p.sums.offset, x, item, sizeof(float)); };
  // Where an index counts from.
  const auto corner = [](const PoolAxis& axis, int window) {
    return sizeof(Index) == 1 ? covered(axis, {window, window + 1}).first : 0;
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
    const int left = corner(columns, q);
    const auto load = [&](int window) {
      const auto [r, s] = divide(int(index.load<Index>(window, q)), p.index_width);
      return Routed{widen(gradient.load<T>(window, q)), load_shared<int>(top(window)) + r, left + s};
    };
    walk_line(y.rows, load, [&](const Routed& next, bool real) {
      const bool active = real && x.rows.holds(next.row);
      const float sum = load_shared<float>(to.at(next.row, q), active) + next.gradient;
      to.store(next.row, q, RowGradient{sum, next.column}, active);
    });
  });
  __syncthreads();  // The columns are summed, and the sums may overwrite the staged tiles.
  clear<kThreads>(p.sums);
  __syncthreads();  // The sums are zero.

  for_each_item<kThreads>(p.rows, tile, 1, [&](Item item) {
    const int h = x.rows.first + item.row;
    if (h >= x.rows.end) return;
    const Cells<true> from = between(item), to = sums(item);
    const auto load = [&](int q) { return from.load<RowGradient>(h, q); };
    walk_line(y.columns, load, [&](const RowGradient& next, bool real) {
      const bool active = real && x.columns.holds(next.column);
      to.store(h, next.column, load_shared<float>(to.at(h, next.column), active) + next.sum, active);
    });
  });
  __syncthreads();  // The rows are summed, and the results may overwrite the first pass's.

  for_each_item<kThreads>(p.columns, tile, 1, [&](Item item) {
    const int w = x.columns.first + item.column;
    if (w >= x.columns.end) return;
    const Cells<true> from = sums(item), to = target.cells(item);
    for (int h = x.rows.first; h < x.rows.end; ++h) to.store(h, w, narrow<T>(from.load<float>(h, w)));
  });
  __syncthreads();  // Every result is in shared memory.
  target.store();
}

template <class T, int kThreads>
__device__ void route(const PoolRouteParams& p) {
  if (p.staged.windows.index_kind == PoolIndex::plane) return route_tile<T, int64, kThreads>(p);
  route_tile<T, unsigned char, kThreads>(p);
}

}  // namespace gpuconv::pool
