// One plane's cells, in shared or global memory, and how a window's result is written to them.
#pragma once

#include "pool/reducers.cuh"
#include "pool/windows.cuh"
#include "ptx/memory.cuh"

namespace gpuconv::pool {

// Addressed by the tensor's own rows and columns. The offsets wrap around, so `origin` may lie far outside a tile.
template <bool kShared>
struct Cells {
  char* base;
  unsigned origin, row_pitch, column_pitch;

  GPUCONV_DEVICE char* at(int row, int column) const {
    return base + (row * row_pitch + (origin + column * column_pitch));
  }

  // A value of over 16 bytes moves in pieces.
  template <class Value>
  using Piece = Select<(sizeof(Value) > 16), Chunk, Value>;

  template <class Value>
  GPUCONV_DEVICE Value load(int row, int column) const {
    Piece<Value> pieces[sizeof(Value) / sizeof(Piece<Value>)];
#pragma unroll
    for (int i = 0; i < sizeof(pieces) / sizeof(pieces[0]); ++i) {
      const char* source = at(row, column) + 16 * i;
      pieces[i] = kShared ? load_shared<Piece<Value>>(source) : load_global<Piece<Value>>(source);
    }
    return bit_cast<Value>(pieces);
  }

  template <class Value>
  GPUCONV_DEVICE void store(int row, int column, const Value& value, bool active = true) const {
    constexpr int kPieces = sizeof(Value) / sizeof(Piece<Value>);
    const auto pieces = bit_cast<Pack<Piece<Value>, kPieces>>(value);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if constexpr (kShared) {
        store_shared(at(row, column) + 16 * i, pieces[i], active);
      } else {
        store_global(at(row, column) + 16 * i, pieces[i], active);
      }
    }
  }
};

template <bool kShared>
struct Operands {
  Cells<kShared> source, target, index;
};

// The elements of y. `weight` matters to a sum only.
template <class T, int V>
GPUCONV_DEVICE Pack<T, V> result_of(Sum<T, V> sum, float weight) {
#pragma unroll
  for (int i = 0; i < V; ++i) sum.values[i] = average<T>(sum.values[i], weight);
  return narrow_all<T>(sum.values);
}

template <class State>
GPUCONV_DEVICE auto result_of(const State& maximum, float) {
  return maximum.cells();
}

// The elements of the index, from positions that count from the window's corner (top, left).
template <class Index, class T, int V>
GPUCONV_DEVICE Pack<Index, V> index_of(const LocatedMaximum<T, V>& state, const PoolWindows& windows, int top, int left) {
  if constexpr (sizeof(Index) == 1) {
    return state.position_bytes();
  } else {
    Pack<Index, V> indices;
#pragma unroll
    for (int i = 0; i < V; ++i) indices[i] = plane_index(windows, state.position(i), top, left);
    return indices;
  }
}

}  // namespace gpuconv::pool
