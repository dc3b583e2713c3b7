// Any window, as two passes through shared memory: across each row, then down each column.
//
// A window costs its width plus its height, not its area. With stride 1, four adjacent windows also share the cells
// that they all hold. The gradient of an average is the same two passes, over the windows that cover each cell.
#pragma once

#include "pool/staging.cuh"

namespace gpuconv::pool {

constexpr int kRun = 4;

// The sources of one target, along one axis: first, first + dilation, ... below `end`. It would begin at `start` if
// nothing were clipped.
struct alignas(16) Reach {
  int start, first, end;
  float weight;
};

// One axis of a tile, with what the block works out once for each of its targets and, backward, its sources.
template <class T, bool kBackward>
struct TileAxis {
  const PoolAxis& axis;
  Range targets, sources;
  int table, run;

  GPUCONV_DEVICE TileAxis(const PoolAxis& axis, Range targets, int table, int run)
      : axis(axis), targets(targets), table(table), run(run) {
    sources = kBackward ? covering(axis, targets).clipped(axis.outputs)
                        : staged_inputs(axis, targets, covered(axis, targets));
  }

  GPUCONV_DEVICE char* entry(int number) const { return dynamic_shared() + table + number * int(sizeof(Reach)); }
  GPUCONV_DEVICE int table_end() const {
    return table + (targets.size() + (kBackward ? sources.size() : 0)) * sizeof(Reach);
  }
  GPUCONV_DEVICE Reach reach(int target) const { return load_shared<Reach>(entry(target - targets.first)); }
  // What a source's gradient is multiplied by.
  GPUCONV_DEVICE float share(int source) const {
    return load_shared<float>(entry(targets.size() + source - sources.first));
  }

  GPUCONV_DEVICE Reach find_reach(int target) const {
    if constexpr (kBackward) {
      const Range windows = covering(axis, {target, target + 1});
      return {target + axis.padding - axis.span + 1, windows.first, windows.end, 0.0f};
    } else {
      const Range window = covered(axis, {target, target + 1});
      const int skipped = window.first < 0 ? ceil_div(-window.first, axis.dilation) * axis.dilation : 0;
      return {window.first, window.first + skipped, min(window.end, axis.inputs), weight_of<T>(axis, window)};
    }
  }

  template <int kThreads>
  GPUCONV_DEVICE void fill_table() const {
#pragma unroll 1
    for (int i = threadIdx.x; i < targets.size(); i += kThreads) store_shared(entry(i), find_reach(targets.first + i));
    if constexpr (kBackward) {
#pragma unroll 1
      for (int i = threadIdx.x; i < sources.size(); i += kThreads) {
        const Range window = covered(axis, {sources.first + i, sources.first + i + 1});
        store_shared(entry(targets.size() + i), share_of(axis, window));
      }
    }
  }

  // Calls emit(target, state) on one run of targets, given load(source, mask); see Cells::load.
  template <class State, class Load, class Emit>
  GPUCONV_DEVICE void reduce(int target, Load load, Emit emit) const {
    const auto real = [&](int i, unsigned mask = ~0u) { return load(i, State::kSums ? mask : ~0u); };
    const auto padded = [&](int i) { return real(sources.nearest(i), sources.holds(i) ? ~0u : 0u); };
    const Reach at = reach(target);
    // With stride 1, what all of the run's windows hold; else the one window.
    const int first = run == 1 ? at.first : at.start + kRun - 1;
    State states[kRun];
    states[0] = real(sources.nearest(first), sources.holds(first) && first < at.end ? ~0u : 0u);
#pragma unroll 2
    for (int i = max(first + axis.dilation, sources.first); i < at.end; i += axis.dilation) states[0].merge(real(i));
    if (run == kRun) {
#pragma unroll
      for (int j = 1; j < kRun; ++j) states[j] = merged(states[j - 1], padded(at.start + axis.taps + j - 1));
      State head = padded(first - 1);
#pragma unroll
      for (int j = kRun - 2; j >= 0; --j) {
        states[j] = merged(head, states[j]);
        if (j > 0) head = merged(padded(at.start + j - 1), head);
      }
    }
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      if (j < run && target + j < targets.end) emit(target + j, states[j]);
    }
  }
};

template <class T, int V, int kThreads, class State, bool kBackward>
GPUCONV_DEVICE void separable(const PoolSeparableParams& p) {
  const PoolWindows& windows = p.staged.windows;
  const Box tile = block_tile(p.staged.tiling);
  const TileAxis<T, kBackward> rows(windows.rows, tile.rows, p.tables, p.row_run);
  const TileAxis<T, kBackward> columns(windows.columns, tile.columns, rows.table_end(), p.column_run);
  const Region written = {rows.targets, columns.targets};
  const Staged<T, kThreads> source(p.staged.source, tile, {rows.sources, columns.sources});
  source.load();
  rows.template fill_table<kThreads>();
  columns.template fill_table<kThreads>();
  wait_for_tiles();

  // Positions count from the corner of the staged cells, with rows a window's width apart.
  const auto between = [&](Item item) {
    return shared_cells(p.between, p.between.offset, {rows.sources, columns.targets}, item, sizeof(State));
  };
  for_each_item<kThreads>(p.across, tile, V, [&](Item item) {
    const int h = rows.sources.first + item.row, row_position = item.row * windows.columns.span - columns.sources.first;
    const int first = columns.targets.first + item.column * columns.run;
    if (h >= rows.sources.end || first >= columns.targets.end) return;
    const Cells<true> from = source.cells(item, V), to = between(item);
    const unsigned from_row = from.row(h), to_row = to.row(h);
    const auto load = [&](int w, unsigned mask) {
      State state = State::of(from.load<Pack<T, V>>(from.in_row(from_row, w), mask), row_position + w);
      if constexpr (kBackward) state = state.scaled(columns.share(w));
      return state;
    };
    columns.template reduce<State>(first, load, [&](int q, State state) {
      if constexpr (kBackward) state = state.scaled(rows.share(h));
      to.store(to.in_row(to_row, q), state);
    });
  });
  __syncthreads();  // The rows are reduced, and the results may overwrite the source.

  const Staged<T, kThreads> target(p.staged.target, tile, written);
  const Staged<unsigned char, kThreads> index(p.staged.index, tile, written);
  for_each_item<kThreads>(p.down, tile, V, [&](Item item) {
    const int q = columns.targets.first + item.column;
    if (q >= columns.targets.end) return;
    const Cells<true> from = between(item), values = target.cells(item, V), indices = index.cells(item, V);
    const unsigned from_column = from.column(q), value_column = values.column(q), index_column = indices.column(q);
    const Reach column = columns.reach(q);
    const auto load = [&](int h, unsigned mask) { return from.load<State>(from.in_column(from_column, h), mask); };
    const auto emit = [&](int number, State state) {
      const unsigned value_at = values.in_column(value_column, number),
                     index_at = indices.in_column(index_column, number);
      if constexpr (kBackward) return values.store_rounded<T>(value_at, state.values);
      const Reach row = rows.reach(number);
      values.store_result<T, V>(value_at, state, row.weight * column.weight);
      if constexpr (State::kLocates) {
        state =
            state.moved((rows.sources.first - row.start) * windows.columns.span + columns.sources.first - column.start);
        if (windows.index_kind == PoolIndex::plane) {
          indices.store_index<int64>(index_at, state, windows, row.start, column.start);
        } else {
          indices.store_index<unsigned char>(index_at, state, windows, row.start, column.start);
        }
      }
    };
    const int first = rows.targets.first + item.row * p.strip, end = min(first + p.strip, rows.targets.end);
#pragma unroll 1
    for (int number = first; number < end; number += rows.run) rows.template reduce<State>(number, load, emit);
  });
  __syncthreads();  // Every result is in shared memory.
  target.store();
  if constexpr (State::kLocates) index.store();
}

template <class T, int V, int kThreads>
__device__ void separable_max(const PoolSeparableParams& p) {
  if (p.staged.windows.index_kind == PoolIndex::none) return separable<T, V, kThreads, Maximum<T, V>, false>(p);
  separable<T, V, kThreads, LocatedMaximum<T, V>, false>(p);
}

template <class T, int V, int kThreads>
__device__ void separable_avg(const PoolSeparableParams& p) {
  if (p.backward) return separable<T, V, kThreads, Sum<T, V>, true>(p);
  separable<T, V, kThreads, Sum<T, V>, false>(p);
}

}  // namespace gpuconv::pool
