// The filter operand of fprop and dgrad: a row of reduction channels per filter.
#pragma once

#include "common/tensor_math.cuh"
#include "igemm/params.h"
#include "igemm/tile.cuh"

namespace gpuconv {

template <class T, int kThreads, int kFilters>
struct FilterLoader {
  static constexpr int kPass = kThreads / kRowChunks;
  const FilterParams& p;
  const char* source;
  int target, filters_left, channels_left;

  GPUCONV_DEVICE FilterLoader(const FilterParams& p, int thread, int group, int first_filter, int channels) : p(p) {
    const int row = unsigned(thread) / kRowChunks, chunk = unsigned(thread) % kRowChunks;
    source = p.data + group * p.group_stride + int64(first_filter + row) * p.filter_stride + 16 * chunk;
    target = swizzled(row, 16 * chunk);
    filters_left = p.filters - first_filter - row;
    channels_left = channels - chunk * kPerChunk<T>;
  }

  // Starts copying a row's worth of channels of tap (r, s).
  GPUCONV_DEVICE void copy(char* rows, int r, int s, int channel) const {
    const char* tap = source + (r * p.row_stride + s * p.column_stride + channel * int(sizeof(T)));
    const int filters = channel < channels_left ? filters_left : 0;
#pragma unroll
    for (int row = 0; row < kFilters; row += kPass) {
      copy_async<16>(rows + target + row * kRowBytes, step_bytes(tap, row, p.filter_stride), row < filters ? 16 : 0);
    }
  }
};

// wgmma reads its filters straight from shared memory, so float32 ones are rounded, or split in two, beforehand.
enum class Packing { copy, round, split };

// Rewrites a filter of any strides in that form. A thread makes one chunk, and threads follow the source's order.
template <class Element, Packing kPacking>
__device__ void pack_filter(const PackFilterParams& p) {
  int index = blockIdx.x * blockDim.x + threadIdx.x, channel = 0;
  if (index >= p.chunks) return;
  const Element* source = static_cast<const Element*>(p.source);
  Element* target = static_cast<Element*>(p.target);
  const auto step = [&](const PackDimension& dimension) {
    const int at = take_coordinate(index, dimension.size);
    source += at * dimension.source_stride;
    target += at * dimension.target_stride;
    channel += at * dimension.channel_step;
  };
  step(p.first), step(p.second), step(p.third), step(p.fourth), step(p.fifth);
  Pack<Element, kPerChunk<Element>> chunk;
#pragma unroll
  for (int i = 0; i < kPerChunk<Element>; ++i) {
    chunk[i] = load_global<Element>(source + i * p.channel_stride, channel + i < p.channels);
  }
  if constexpr (kPacking == Packing::copy) {
    store_global(target, chunk);
  } else {
    const auto parts = TensorMath<float, kPacking == Packing::split>::prepare(chunk);
    store_global(target, parts.high);
    if (kPacking == Packing::split) store_global(target + int64(p.chunks) * kPerChunk<Element>, parts.low);
  }
}

}  // namespace gpuconv
