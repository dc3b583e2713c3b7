// Loading an image of at most four channels into cells. A float32 cell is one pixel. A 16-bit cell holds two adjacent
// taps, as two columns of four channels.
#pragma once

#include "grouped/cells.cuh"

namespace gpuconv {

template <class T>
struct PixelReader {
  using Values = Pack<unsigned, 4>;
  static GPUCONV_DEVICE Values read(const CellRegion<T>& region, const CellItem& item) {
    return region.template read<unsigned, 4>(region.origin(item));
  }
  static GPUCONV_DEVICE Chunk cell(const Values& values) { return values; }
};

// One element at a time, for any strides.
template <class T>
struct PairReader {
  using Values = Pack<Pack<unsigned, 4>, 2>;
  static GPUCONV_DEVICE Values read(const CellRegion<T>& region, const CellItem& item) {
    return {region.template read<unsigned short, 4>(region.origin(item)),
            region.template read<unsigned short, 4>(region.origin(item, region.source.pair_gap))};
  }
  static GPUCONV_DEVICE Chunk cell(const Values& values) { return pack_cell(bit_cast<Pack<unsigned, 8>>(values)); }
};

// Both columns of an NCHW row at once.
template <class T>
struct PairWordReader : PixelReader<T> {
  static GPUCONV_DEVICE Chunk cell(const Pack<unsigned, 4>& words) {
    return {__byte_perm(words[0], words[1], kLowHalves), __byte_perm(words[2], words[3], kLowHalves),
            __byte_perm(words[0], words[1], kHighHalves), __byte_perm(words[2], words[3], kHighHalves)};
  }
};

// Two channels_last pixels of three channels, as three words.
template <class T>
struct PackedPairReader {
  using Values = Pack<unsigned, 4>;
  static GPUCONV_DEVICE Values read(const CellRegion<T>& region, const CellItem& item) {
    const CellOrigin origin = region.origin(item);
    Values words = {};
#pragma unroll
    for (int i = 0; i < 3; ++i) words[i] = load_global<unsigned>(region.data + origin.offset + 2 * i, origin.exists);
    return words;
  }
  static GPUCONV_DEVICE Chunk cell(const Values& words) {
    return {words[0], words[1] & 0xffff, __funnelshift_r(words[1], words[2], 16), words[2] >> 16};
  }
};

// Each thread reads several items before it writes any, to keep their loads in flight together.
template <class Reader, class T>
GPUCONV_DEVICE void gather_image(const CellRegion<T>& region) {
  constexpr int kBatch = sizeof(typename Reader::Values) > 16 ? 3 : 5;
  const int items = region.source.items.value;
#pragma unroll 1
  for (int first = threadIdx.x; first < items; first += kBatch * blockDim.x) {
    typename Reader::Values values[kBatch];
    int targets[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const CellItem item = region.item(first + i * blockDim.x);
      values[i] = Reader::read(region, item);
      targets[i] = region.target(item, item.position);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      store_shared(dynamic_shared() + targets[i], Reader::cell(values[i]), first + i * blockDim.x < items);
    }
  }
}

template <class T>
GPUCONV_DEVICE void load_image(const CellRegion<T>& region) {
  if constexpr (sizeof(T) == 4) {
    gather_image<PixelReader<T>>(region);
  } else if (region.source.load == CellLoad::pair_words) {
    gather_image<PairWordReader<T>>(region);
  } else if (region.source.load == CellLoad::packed_pairs) {
    gather_image<PackedPairReader<T>>(region);
  } else {
    gather_image<PairReader<T>>(region);
  }
}

}  // namespace gpuconv
