// The common windows in NCHW, and in channels_last with odd channels: through shared memory, an element at a time.
//
// A block stages a tile, walks it, and writes the results back in whole chunks. A strip is three windows wide: they
// share loads, and an odd distance between threads spreads them over the banks.
#pragma once

#include "pool/slide.cuh"
#include "pool/staging.cuh"

namespace gpuconv::pool {

template <int kThreads>
struct StagedSlide {
  // Along one axis: a tile's steps, and the inputs and outputs that go with them.
  template <class Pass, class W>
  struct Extent {
    Range steps, x, y;

    GPUCONV_DEVICE Extent(const PoolAxis& axis, Range tile) {
      steps = {tile.first + first_step<Pass, W>(axis), tile.end + first_step<Pass, W>(axis)};
      const int first = W::window(axis, steps.first).first, end = W::window(axis, steps.end).first;
      if constexpr (Pass::kBackward) {
        x = Range{first, end}.clipped(axis.inputs);
        y = Range{steps.first - W::kOverlap, steps.end}.clipped(axis.outputs);
      } else {
        x = staged_inputs(axis, steps, {first, end + W::kOverlap});
        y = steps;
      }
    }
  };

  template <class Pass, int kTaps, int kStride, class Index>
  static GPUCONV_DEVICE void run(const PoolSlideStagedParams& p) {
    using T = typename Pass::Element;
    // Two steps at a time replace both shared rows of a 3x3 window with stride 1, so none is moved between registers.
    using W = Walk<kTaps, kStride, kTaps - kStride == 2 ? 2 : 1, 3>;
    const PoolWindows& windows = p.staged.windows;
    const Box tile = block_tile(p.staged.tiling);
    const Extent<Pass, W> rows(windows.rows, tile.rows), columns(windows.columns, tile.columns);
    const Region x = {rows.x, columns.x}, y = {rows.y, columns.y};
    const Region readable = Pass::kBackward ? y : x, writable = Pass::kBackward ? x : y;
    const Staged<T, kThreads> source(p.staged.source, tile, readable), target(p.staged.target, tile, writable);
    const Staged<Index, kThreads> index(p.staged.index, tile, y);
    source.load();
    if constexpr (Pass::kIndexed && Pass::kBackward) index.load();
    wait_for_tiles();
    for_each_item<kThreads>(p.items, tile, 1, [&](Item item) {
      const int first = rows.steps.first + item.row * p.strip, column = columns.steps.first + item.column * W::kColumns;
      if (first >= rows.steps.end || column >= columns.steps.end) return;
      const Strip strip = {{first, min(first + p.strip, rows.steps.end)}, column, readable, writable};
      Pass::template run<W, 1, Index>(windows, Operands<true>{source.cells(item), target.cells(item), index.cells(item)},
                                      strip);
    });
    __syncthreads();  // Every result is in shared memory.
    target.store();
    if constexpr (Pass::kIndexed && !Pass::kBackward) index.store();
  }
};

template <class Pass, int kThreads>
__device__ void slide_staged(const PoolSlideStagedParams& p) {
  slide<StagedSlide<kThreads>, Pass>(p, p.staged.windows);
}

}  // namespace gpuconv::pool
