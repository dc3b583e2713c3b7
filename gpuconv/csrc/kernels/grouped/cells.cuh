// Loading a tile of any layout into cells: 16 bytes of one pixel's channels, the row that ldmatrix takes.
#pragma once

#include "grouped/tiles.cuh"

namespace gpuconv {

template <class T>
using ElementBits = Select<sizeof(T) == 2, unsigned short, unsigned>;

// One of the pixels, or pairs of pixels, that a tile loads.
struct CellItem {
  int row;  // Elements from the region's corner to its row.
  int column;
  bool has_row;  // Otherwise it is padding.
  int cells;     // Bytes into shared memory, of its row.
  int position;  // Among the items of that row.
};

// Where an item's elements begin.
struct CellOrigin {
  int offset;
  bool exists;
};

// The part of a tensor that one tile covers.
template <class T>
struct CellRegion {
  const CellSource& source;
  const T* data;
  int cells, images, channels, top, left;

  GPUCONV_DEVICE CellRegion(const CellSource& source, const GridTile& tile, int first_channel, int stage)
      : source(source),
        data(element<T>(source.tensor, tile.image, first_channel, 0, 0)),
        cells(stage + source.offset),
        images(source.batch - tile.image),
        channels(min(source.channels - first_channel, source.chunks.value * kPerChunk<T>)),
        top(tile.row * source.rows.advance + source.rows.start),
        left(tile.column * source.columns.advance + source.columns.start) {}

  // An index past the end gives an item without a row.
  GPUCONV_DEVICE CellItem item(int index) const {
    const auto [line, column] = divide(index, source.columns.count);
    const auto [image, row] = divide(line, source.rows.count);
    const int h = cell_of(top + row, source.rows.size);
    const bool has_row = index < source.items.value && image < images && is_below(h, source.rows.size);
    return {has_row ? image * int(source.tensor.n) + h * int(source.tensor.h) : 0, left + column * source.columns.step,
            has_row,
            cells + image * source.image_pitch + row_offset(source, source.rows.shift + row * source.rows.spread),
            column};
  }

  GPUCONV_DEVICE CellOrigin origin(const CellItem& item, int further = 0) const {
    const int w = cell_of(item.column + further, source.columns.size);
    const bool exists = item.has_row && is_below(w, source.columns.size);
    return {exists ? item.row + w * int(source.tensor.w) : 0, exists};
  }

  GPUCONV_DEVICE int target(const CellItem& item, int position) const {
    return item.cells + column_offset(source, source.columns.shift + position * source.columns.spread);
  }

  // The mode is tested first, since all threads agree on it.
  GPUCONV_DEVICE int cell_of(int coordinate, int size) const {
    return source.padding_mode == PaddingMode::zeros ? coordinate : unpad(coordinate, size, source.padding_mode);
  }

  // kCount channels, each read as one V; zeros where there is none. With kWhole, all of them exist if the first does.
  template <class V, int kCount, bool kWhole = false>
  GPUCONV_DEVICE Pack<unsigned, kCount> read(const CellOrigin& origin, int first = 0) const {
    const int live = origin.exists ? channels - first : 0, stride = source.tensor.c;
    const T* at = step_bytes(data, origin.offset + (live > 0 ? first * stride : 0), sizeof(T));
    Pack<unsigned, kCount> values;
#pragma unroll
    for (int c = 0; c < kCount; ++c)
      values[c] = load_global<V>(step_bytes(at, stride, c * sizeof(T)), (kWhole ? 0 : c) < live);
    return values;
  }
};

// Selectors for __byte_perm: the low, or the high, halves of two registers.
constexpr unsigned kLowHalves = 0x5410, kHighHalves = 0x7632;

GPUCONV_DEVICE Chunk pack_cell(const Pack<unsigned, 4>& values, unsigned = kLowHalves) { return values; }

GPUCONV_DEVICE Chunk pack_cell(const Pack<unsigned, 8>& values, unsigned halves = kLowHalves) {
  Chunk cell;
#pragma unroll
  for (int i = 0; i < 4; ++i) cell[i] = __byte_perm(values[2 * i], values[2 * i + 1], halves);
  return cell;
}

// For any strides. A thread has 32 channels of an item in flight at once, and adjacent lanes take adjacent items.
// Items of two 16-bit pixels let a warp read whole 128-byte lines of NCHW; they need whole cells of channels.
template <int kPixels, class T>
GPUCONV_DEVICE void gather_cells(const CellRegion<T>& region) {
  using Bits = Select<kPixels == 2, unsigned, ElementBits<T>>;
  constexpr int kChunks = 32 / kPerChunk<T>;
  const CellSource& source = region.source;
  // Eight lanes that write every other cell would share banks, so four of them begin with their second pixel.
  const int first_pixel = threadIdx.x / 4 & source.phases.value & (kPixels - 1);
#pragma unroll 1
  for (int index = threadIdx.x; index < source.items.value * ceil_div(source.chunks.value, kChunks);
       index += blockDim.x) {
    const auto [batch, pixel] = divide(index, source.items);
    const CellItem item = region.item(pixel);
    const CellOrigin origin = region.origin(item);
    Pack<unsigned, kPerChunk<T>> values[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      values[i] = region.template read<Bits, kPerChunk<T>, kPixels == 2>(origin, 32 * batch + i * kPerChunk<T>);
    }
#pragma unroll
    for (int turn = 0; turn < kPixels; ++turn) {
      const int which = first_pixel ^ turn, target = region.target(item, kPixels * item.position + which);
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const int chunk = kChunks * batch + i;
        store_shared(dynamic_shared() + target + chunk * source.chunk_pitch,
                     pack_cell(values[i], which ? kHighHalves : kLowHalves), chunk < source.chunks.value);
      }
    }
  }
}

// Channels_last memory holds cells already. Each lane locates one pixel, and the warp copies all 32 in memory order.
template <class T>
GPUCONV_DEVICE void copy_cells(const CellRegion<T>& region) {
  constexpr int kPadding = 1;  // No cell begins at an odd offset.
  const CellSource& source = region.source;
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int first = own_warp() * kWarpSize; first < source.items.value; first += blockDim.x) {
    const CellItem item = region.item(first + lane);
    const CellOrigin origin = region.origin(item);
    const int own_offset = origin.exists ? origin.offset : kPadding, own_target = region.target(item, item.position);
    const int count = min(source.items.value - first, kWarpSize) * source.chunks.value;
#pragma unroll 2
    for (int done = 0; done < count; done += kWarpSize) {
      const auto [pixel, chunk] = divide(done + lane, source.chunks);
      const int offset = __shfl_sync(kFullWarp, own_offset, pixel), target = __shfl_sync(kFullWarp, own_target, pixel);
      const bool exists = offset != kPadding && chunk * kPerChunk<T> < region.channels;
      copy_async<kCellBytes>(dynamic_shared() + target + chunk * source.chunk_pitch,
                             step_bytes(region.data, exists ? offset + chunk * kPerChunk<T> : 0, sizeof(T)),
                             exists ? kCellBytes : 0, done + lane < count);
    }
  }
}

template <class T>
GPUCONV_DEVICE void load_cells(const CellRegion<T>& region) {
  if (region.source.load == CellLoad::copy) return copy_cells(region);
  if constexpr (sizeof(T) == 2) {
    if (region.source.load == CellLoad::channel_words) return gather_cells<2>(region);
  }
  gather_cells<1>(region);
}

}  // namespace gpuconv
