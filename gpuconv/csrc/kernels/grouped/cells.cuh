// Loading a tile of any layout into cells: 16 bytes of one pixel's channels, the row that ldmatrix takes.
#pragma once

#include "grouped/tiles.cuh"

namespace gpuconv {

template <class T>
using ElementBits = Select<sizeof(T) == 2, unsigned short, unsigned>;

// What one thread loads at a time: a cell, or the cells of two adjacent pixels.
template <class T>
struct CellItem {
  const T* row;  // Its first channel, at column 0.
  int column;
  int channels;  // From its first to the tensor's last; none if the row is padding.
  char* cells;
  int position;  // Among the columns of `cells`.
  bool active;
};

// The part of a tensor that one tile covers.
template <class T>
struct CellRegion {
  const CellSource& source;
  const T* data;
  char* cells;
  int images, channels, top, left;

  GPUCONV_DEVICE CellRegion(const CellSource& source, const PixelTile& tile, int first_channel, int stage)
      : source(source),
        data(element<T>(source.tensor, tile.image, first_channel, 0, 0)),
        cells(dynamic_shared() + stage + source.offset),
        images(source.batch - tile.image),
        channels(source.channels - first_channel),
        top(tile.row * source.rows.advance + source.rows.start),
        left(tile.column * source.columns.advance + source.columns.start) {}

  GPUCONV_DEVICE CellItem<T> item(int chunk, int pixel, bool active) const {
    const auto [upper, column] = divide(pixel, source.columns.count);
    const auto [image, row] = divide(upper, source.rows.count);
    return item(chunk, image, row, column, active);
  }

  // Items in the order of NCHW.
  GPUCONV_DEVICE CellItem<T> planar_item(int index) const {
    const auto [line, column] = divide(min(index, source.items - 1), source.columns.count);
    const auto [plane, row] = divide(line, source.rows.count);
    const auto [chunk, image] = divide(plane, source.images);
    return item(chunk, image, row, column, index < source.items);
  }

  GPUCONV_DEVICE CellItem<T> item(int chunk, int image, int row, int column, bool active) const {
    const TensorRef& tensor = source.tensor;
    const int h = unpad(top + row, source.rows.size, source.padding_mode), channel = chunk * kPerChunk<T>;
    const bool inside = active && image < images && within(h, source.rows.size);
    const int along = column * source.columns.step;
    return {data + (inside ? image * int(tensor.n) + channel * int(tensor.c) + h * int(tensor.h) : 0),
            left + along,
            inside ? channels - channel : 0,
            cells + image * source.image_pitch + (source.rows.shift + row * source.rows.spread) * source.row_pitch +
                chunk * source.chunk_pitch,
            column,
            active};
  }
};

GPUCONV_DEVICE int cell_offset(const CellSource& source, int position) {
  return column_offset(source, source.columns.shift + position * source.columns.spread);
}

// kCount channels of the item at `column`, each read as one V; zeros where there is no such element.
template <class V, int kCount, class T>
GPUCONV_DEVICE Pack<unsigned, kCount> read_channels(const CellSource& source, const CellItem<T>& item, int column) {
  const int w = unpad(column, source.columns.size, source.padding_mode);
  const int live = within(w, source.columns.size) ? item.channels : 0;
  const T* first = item.row + int64(w) * int(source.tensor.w);
  Pack<unsigned, kCount> values;
#pragma unroll
  for (int c = 0; c < kCount; ++c) values[c] = load_global<V>(first + c * int(source.tensor.c), c < live);
  return values;
}

// Selectors for __byte_perm: the low, or the high, halves of two registers.
constexpr unsigned kLowHalves = 0x5410, kHighHalves = 0x7632;

GPUCONV_DEVICE Chunk pack_cell(const Pack<unsigned, 4>& values, unsigned = kLowHalves) { return values; }

GPUCONV_DEVICE Chunk pack_cell(const Pack<unsigned, 8>& values, unsigned halves = kLowHalves) {
  Chunk cell;
#pragma unroll
  for (int i = 0; i < 4; ++i) cell[i] = __byte_perm(values[2 * i], values[2 * i + 1], halves);
  return cell;
}

// One element at a time, for any strides.
template <class T>
struct ChannelReader {
  using Values = Pack<unsigned, kPerChunk<T>>;

  static GPUCONV_DEVICE Values read(const CellSource& source, const CellItem<T>& item) {
    return read_channels<ElementBits<T>, kPerChunk<T>>(source, item, item.column);
  }
  static GPUCONV_DEVICE void write(const CellSource& source, const CellItem<T>& item, const Values& values) {
    store_shared(item.cells + cell_offset(source, item.position), pack_cell(values), item.active);
  }
};

// Two 16-bit pixels of an NCHW row at a time, so that a warp reads whole 128-byte lines.
template <class T>
struct ChannelWordReader {
  using Values = Pack<unsigned, 8>;

  static GPUCONV_DEVICE Values read(const CellSource& source, const CellItem<T>& item) {
    return read_channels<unsigned, 8>(source, item, item.column);
  }
  static GPUCONV_DEVICE void write(const CellSource& source, const CellItem<T>& item, const Values& values) {
    // Eight lanes that write every other cell would share banks, so four of them begin with their second pixel.
    const int first = threadIdx.x / 4 & source.phases.value & 1;
#pragma unroll
    for (int turn = 0; turn < 2; ++turn) {
      const int pixel = first ^ turn;
      store_shared(item.cells + cell_offset(source, 2 * item.position + pixel),
                   pack_cell(values, pixel ? kHighHalves : kLowHalves), item.active);
    }
  }
};

// Each thread reads kBatch items before it writes any, to keep their loads in flight together.
template <class Reader, int kBatch, class T>
GPUCONV_DEVICE void gather_cells(const CellRegion<T>& region) {
#pragma unroll 1
  for (int first = 0; first < region.source.items; first += kBatch * blockDim.x) {
    CellItem<T> items[kBatch];
    typename Reader::Values values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      items[i] = region.planar_item(first + i * blockDim.x + threadIdx.x);
      values[i] = Reader::read(region.source, items[i]);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) Reader::write(region.source, items[i], values[i]);
  }
}

// Channels_last memory holds cells already.
template <class T>
GPUCONV_DEVICE void copy_cells(const CellRegion<T>& region) {
  const CellSource& source = region.source;
#pragma unroll 2
  for (int index = threadIdx.x; index < source.items; index += blockDim.x) {
    const auto [pixel, chunk] = divide(index, source.chunks);
    const CellItem<T> item = region.item(chunk, pixel, true);
    const int w = unpad(item.column, source.columns.size, source.padding_mode);
    const bool inside = item.channels > 0 && within(w, source.columns.size);
    copy_async<kCellBytes>(item.cells + cell_offset(source, item.position),
                           inside ? item.row + w * int(source.tensor.w) : source.tensor.data, inside ? kCellBytes : 0);
  }
}

template <int kBatch, class T>
GPUCONV_DEVICE void load_cells(const CellRegion<T>& region) {
  if (region.source.load == CellLoad::copy) return copy_cells(region);
  if constexpr (sizeof(T) == 2) {
    if (region.source.load == CellLoad::channel_words) return gather_cells<ChannelWordReader<T>, kBatch>(region);
  }
  gather_cells<ChannelReader<T>, kBatch>(region);
}

}  // namespace gpuconv
