// Cells for 16-bit images of at most four channels: each holds two adjacent taps, as two columns of four channels.
#pragma once

#include "grouped/cells.cuh"

namespace gpuconv {

// One element at a time, for any strides.
template <class T>
struct PairReader {
  using Values = Pack<Pack<unsigned, 4>, 2>;

  static GPUCONV_DEVICE Values read(const CellSource& source, const CellItem<T>& item) {
    return {read_channels<ElementBits<T>, 4>(source, item, item.column),
            read_channels<ElementBits<T>, 4>(source, item, item.column + source.pair_gap)};
  }
  static GPUCONV_DEVICE void write(const CellSource& source, const CellItem<T>& item, const Values& values) {
    store_shared(item.cells + cell_offset(source, item.position), pack_cell(bit_cast<Pack<unsigned, 8>>(values)),
                 item.active);
  }
};

// Both columns of an NCHW row at once.
template <class T>
struct PairWordReader {
  using Values = Pack<unsigned, 4>;

  static GPUCONV_DEVICE Values read(const CellSource& source, const CellItem<T>& item) {
    return read_channels<unsigned, 4>(source, item, item.column);
  }
  static GPUCONV_DEVICE void write(const CellSource& source, const CellItem<T>& item, const Values& values) {
    const Chunk cell = {__byte_perm(values[0], values[1], kLowHalves), __byte_perm(values[2], values[3], kLowHalves),
                        __byte_perm(values[0], values[1], kHighHalves), __byte_perm(values[2], values[3], kHighHalves)};
    store_shared(item.cells + cell_offset(source, item.position), cell, item.active);
  }
};

}  // namespace gpuconv
