// Strips, the unit of work of the FMA kernels: a few outputs down one column, for one or two channels.
//
// Under one column of the filter, a strip of L outputs and K taps reads a window of only L + K - 1 cells. Strides and
// dilations change nothing but the distance between those cells (see DepthwiseAxis).
#pragma once

#include "common/numbers.cuh"
#include "depthwise/lattice.cuh"
#include "depthwise/tile.cuh"

namespace gpuconv::depthwise {

// How a tile lies in shared memory, and how many adjacent channels a thread takes.
template <class T, bool kLast, int kChannels>
struct Layout {
  using Element = T;
  using Values = Pack<float, kChannels>;
  static constexpr bool kChannelsLast = kLast;
  static constexpr int kWidth = kChannels;
  // The usual bytes between columns. Where it holds, a load's offset is an immediate and costs no instruction.
  static constexpr int kColumnBytes = (kLast ? 32 : 1) * sizeof(T);

  static GPUCONV_DEVICE Values read(const char* cell, bool active = true) {
    return widen_all(load_shared<Pack<T, kChannels>>(cell, active));
  }
};

template <class T>
using Planes = Layout<T, false, 1>;
template <class T>
using Pixels = Layout<T, true, 1>;
template <class T>
using PixelPairs = Layout<T, true, 2>;

// A strip's place in its tile.
struct Item {
  int image, channel, row, column;
};

// A warp's lanes run along the contiguous dimension and then over images, whose pitch the planner picks so that they
// go on through the banks.
template <class Layout>
GPUCONV_DEVICE Item nth_item(int index, const DepthwiseItems& items, const Divisor& spacing, int strip) {
  const auto [upper, fastest] = divide(index, Layout::kChannelsLast ? items.channels : items.columns);
  const auto [top, image] = divide(upper, items.images);
  const auto [place, slower] = divide(top, Layout::kChannelsLast ? items.columns : items.channels);
  const auto [band, phase] = divide(place, spacing);
  const int row = band * spacing.value * strip + phase;
  return Layout::kChannelsLast ? Item{image, fastest * Layout::kWidth, row, slower} : Item{image, slower, row, fastest};
}

// False for the items that a tile at an edge lacks.
GPUCONV_DEVICE bool holds(const Box& box, const Item& item) {
  return item.image < box.images.count && item.channel < box.channels.count && item.row < box.rows.count &&
         item.column < box.columns.count;
}

// The top cell of a window, and the way down from it.
struct WindowStart {
  int column;  // its offset at row 0
  int row, row_step, rows, row_pitch;
};

// A window's cells. Those in the padding point at the zeros with which shared memory starts.
template <int kCells>
struct Window {
  const char* cells[kCells];

  GPUCONV_DEVICE explicit Window(const WindowStart& start) {
    const char* cell = dynamic_shared() + start.column + start.row * start.row_pitch;
    // Any of the first zeros will do. Those at a constant address would be recomputed for each cell on Hopper.
    const char* zeros = dynamic_shared() + (start.column & (kBankBytes - 8));
    int row = start.row;
#pragma unroll
    for (int i = 0; i < kCells; ++i, row += start.row_step, cell += start.row_step * start.row_pitch) {
      cells[i] = below(row, start.rows) ? cell : zeros;
    }
  }

  // For a lane that sits out its warp's reads of the window. It compiles to nothing, but keeps the emulator's
  // counters in step.
  template <class Layout>
  GPUCONV_DEVICE void skip() const {
#pragma unroll
    for (int i = 0; i < kCells; ++i) Layout::read(cells[i], false);
  }

  GPUCONV_DEVICE void shift(int bytes) {
#pragma unroll
    for (int i = 0; i < kCells; ++i) cells[i] += bytes;
  }
};

}  // namespace gpuconv::depthwise
