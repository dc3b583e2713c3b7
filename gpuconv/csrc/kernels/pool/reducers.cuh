// The running result of a window, for V channels: a sum, a maximum, or a maximum and its position.
//
// `merge` takes the result of later cells. It is associative, so windows may be reduced row by row and share parts.
// Merging a cell twice changes no maximum, which lets kernels read the nearest real cell in place of padding.
#pragma once

#include "common/numbers.cuh"
#include "ptx/maximum.cuh"

namespace gpuconv::pool {

constexpr unsigned kMinusInfinity = 0xff800000u;

template <class T, int V>
struct Sum {
  static constexpr bool kSums = true, kLocates = false;
  Pack<float, V> values;

  static GPUCONV_DEVICE Sum empty() { return {}; }
  static GPUCONV_DEVICE Sum of(const Pack<T, V>& cells, int) { return {widen_all(cells)}; }
  GPUCONV_DEVICE void merge(const Sum& later) {
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] += later.values[i];
  }
  GPUCONV_DEVICE Sum moved(int) const { return *this; }
  GPUCONV_DEVICE Sum scaled(float factor) const {
    Sum product;
#pragma unroll
    for (int i = 0; i < V; ++i) product.values[i] = values[i] * factor;
    return product;
  }
  GPUCONV_DEVICE float value(int i) const { return values[i]; }
  GPUCONV_DEVICE int position(int) const { return 0; }
};

// Vectors of 16-bit elements stay packed, two to a register. The hardware's maximum puts +0 above -0; keeping the first
// of them would take two or three instructions in place of one.
template <class T, int V>
struct Maximum {
  static constexpr bool kSums = false, kLocates = false, kPaired = kIsHalfWidth<T> && V > 1;
  static constexpr int kWords = kPaired ? V / 2 : V;
  using Words = Pack<Select<kPaired, unsigned, float>, kWords>;
  Words words;

  static GPUCONV_DEVICE Maximum empty() {
    Pack<float, V> lowest;
#pragma unroll
    for (int i = 0; i < V; ++i) lowest[i] = __uint_as_float(kMinusInfinity);
    return of(narrow_all<T>(lowest), 0);
  }
  static GPUCONV_DEVICE Maximum of(const Pack<T, V>& cells, int) {
    if constexpr (kPaired) {
      return {bit_cast<Words>(cells)};
    } else {
      return {widen_all(cells)};
    }
  }
  GPUCONV_DEVICE void merge(const Maximum& later) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kPaired) {
        words[i] = maximum_of_pairs<T>(words[i], later.words[i]);
      } else {
        words[i] = maximum(words[i], later.words[i]);
      }
    }
  }
  GPUCONV_DEVICE Maximum moved(int) const { return *this; }
  GPUCONV_DEVICE Pack<T, V> cells() const { return bit_cast<Pack<T, V>>(words); }  // where paired
  GPUCONV_DEVICE float value(int i) const {
    if constexpr (kPaired) {
      return widen(cells()[i]);
    } else {
      return words[i];
    }
  }
  GPUCONV_DEVICE int position(int) const { return 0; }
};

// The first of equal values wins, -0 and +0 being equal, but the last NaN.
GPUCONV_DEVICE bool beats(float later, float earlier) { return later > earlier || later != later; }

// The winning cell and its position. Positions are packed like the values, so must lie in [0, 65536).
template <class T, int V>
struct LocatedMaximum {
  using Values = Maximum<T, V>;
  static constexpr bool kSums = false, kLocates = true, kPaired = Values::kPaired;
  static constexpr int kWords = Values::kWords;
  Values best;
  Pack<unsigned, kWords> positions;

  static GPUCONV_DEVICE LocatedMaximum empty() { return {Values::empty(), {}}; }
  static GPUCONV_DEVICE LocatedMaximum of(const Pack<T, V>& cells, int position) {
    return LocatedMaximum{Values::of(cells, 0), {}}.moved(position);
  }
  GPUCONV_DEVICE void merge(const LocatedMaximum& later) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const auto value = later.best.words[i];
      if constexpr (kPaired) {
        const unsigned wins = greater_or_nan_mask<T>(value, best.words[i]);
        best.words[i] = (value & wins) | (best.words[i] & ~wins);
        positions[i] = (later.positions[i] & wins) | (positions[i] & ~wins);
      } else {
        const bool wins = beats(value, best.words[i]);
        best.words[i] = wins ? value : best.words[i];
        positions[i] = wins ? later.positions[i] : positions[i];
      }
    }
  }
  GPUCONV_DEVICE LocatedMaximum moved(int distance) const {
    LocatedMaximum result = *this;
#pragma unroll
    for (int i = 0; i < kWords; ++i) result.positions[i] += distance * (kPaired ? 0x10001u : 1u);
    return result;
  }
  GPUCONV_DEVICE Pack<T, V> cells() const { return best.cells(); }
  GPUCONV_DEVICE float value(int i) const { return best.value(i); }
  GPUCONV_DEVICE int position(int i) const {
    return kPaired ? positions[i / 2] >> 16 * (i % 2) & 0xffff : positions[i];
  }
  GPUCONV_DEVICE Pack<unsigned char, V> position_bytes() const {
    if constexpr (kPaired) {
      const Pack<unsigned, 2> bytes = {__byte_perm(positions[0], positions[1], 0x6420),
                                       __byte_perm(positions[2], positions[3], 0x6420)};
      return bit_cast<Pack<unsigned char, V>>(bytes);
    } else {
      Pack<unsigned char, V> bytes;
#pragma unroll
      for (int i = 0; i < V; ++i) bytes[i] = positions[i];
      return bytes;
    }
  }
};

template <class State>
GPUCONV_DEVICE State merged(State earlier, const State& later) {
  earlier.merge(later);
  return earlier;
}

}  // namespace gpuconv::pool
