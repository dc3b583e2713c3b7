// The common windows in channels_last, straight from global memory.
//
// A thread owns 16 bytes of channels and one short strip, all of whose loads are in flight at once. A block holds few
// channels of many adjacent strips, so that L1 serves the cells that they share.
#pragma once

#include "pool/slide.cuh"

namespace gpuconv::pool {

template <int kThreads>
struct DirectSlide {
  template <class E>
  static GPUCONV_DEVICE Cells<false> cells(const TensorRef& tensor, int n, int channel) {
    constexpr unsigned kBytes = sizeof(E);
    return {reinterpret_cast<char*>(static_cast<E*>(tensor.data) + n * tensor.n), channel * kBytes,
            unsigned(tensor.h) * kBytes, unsigned(tensor.w) * kBytes};
  }

  template <class Pass, int kTaps, int kStride, class Index>
  static GPUCONV_DEVICE void run(const PoolSlideDirectParams& p) {
    using T = typename Pass::Element;
    using W = Walk<kTaps, kStride, 4 / kStride, 1>;
    constexpr int V = kPerChunk<T>;
    const auto [block, group] = divide(blockIdx.x, p.groups);
    const auto [place, lane] = divide(block * kThreads + threadIdx.x, p.lanes);
    const auto [line, column] = divide(place, p.columns);
    const auto [n, number] = divide(line, p.strips);
    const int vector = group * p.lanes.value + lane;
    if (n >= p.batch || vector >= p.vectors) return;
    const PoolAxis &rows = p.windows.rows, &columns = p.windows.columns;
    const Region x = {{0, rows.inputs}, {0, columns.inputs}}, y = {{0, rows.outputs}, {0, columns.outputs}};
    const int first = first_step<Pass, W>(rows) + number * W::kRows;
    const Strip strip = {{first, Pass::kBackward ? first + W::kRows : rows.outputs},
                         first_step<Pass, W>(columns) + column,
                         Pass::kBackward ? y : x,
                         Pass::kBackward ? x : y};
    const Operands<false> io = {cells<T>(p.source, n, vector * V), cells<T>(p.target, n, vector * V),
                                cells<Index>(p.index, n, vector * V)};
    Pass::template run<W, V, Index>(p.windows, io, strip);
  }
};

template <class Pass, int kThreads>
__device__ void slide_direct(const PoolSlideDirectParams& p) {
  slide<DirectSlide<kThreads>, Pass>(p, p.windows);
}

}  // namespace gpuconv::pool
