// Depthwise wgrad on the FMA units, with the bias gradient, in one pass over the input and the output's gradient.
//
// A block owns a few channels and walks over its split of their tiles. Each thread keeps one patch of one filter in
// registers throughout, and adds strips to it. At the end the threads of each patch are summed in a fixed order.
#pragma once

#include "depthwise/gradient.cuh"
#include "depthwise/long_sums.cuh"
#include "depthwise/strip.cuh"

namespace gpuconv::depthwise {

// kRows x kColumns taps, of which those past the filter's edge are dropped. kAdjacent: Layout::kColumnBytes lie
// between the sources of neighbouring columns.
template <class Layout, int kRows, int kColumns, bool kAdjacent>
struct PatchSums {
  using Values = typename Layout::Values;
  static constexpr int kWidth = Layout::kWidth, kTaps = kRows * kColumns;
  LongSums<typename Layout::Element, (kTaps + 1) * kWidth> sums;  // The last tap is the bias gradient.

  // A strip that is being used up from the top.
  struct Strip {
    WindowStart window;
    const char* gradient;
    int gradient_step, rows;
    unsigned columns;  // A bit for each column of the patch that meets the source.
    int column_step;
  };

  // Strips are never padded, since a zero gradient times a NaN in the source would spoil a tap that never met it.
  template <int kLength>
  GPUCONV_DEVICE void add_pieces(Strip& strip) {
#pragma unroll 1
    for (; strip.rows >= kLength; strip.rows -= kLength, strip.window.row += kLength * strip.window.row_step) {
      Values gradients[kLength];
#pragma unroll
      for (int row = 0; row < kLength; ++row, strip.gradient += strip.gradient_step) {
        gradients[row] = Layout::read(strip.gradient);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sums.recent[kTaps * kWidth + i] += gradients[row][i];
      }
      const Window<kLength + kRows - 1> window(strip.window);
#pragma unroll
      for (int s = 0; s < kColumns; ++s) {
        const int shift = s * (kAdjacent ? Layout::kColumnBytes : strip.column_step);
        add_column(s, window, shift, gradients, strip.columns >> s & 1);
      }
    }
  }

  template <int kLength>
  GPUCONV_DEVICE void add_column(int s, const Window<kLength + kRows - 1>& window, int shift,
                                 const Values (&gradients)[kLength], bool active) {
    if (!active) return window.template skip<Layout>();
#pragma unroll
    for (int cell = 0; cell < kLength + kRows - 1; ++cell) {
      const Values values = Layout::read(window.cells[cell] + shift);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const int row = cell - r;
        if (row < 0 || row >= kLength) continue;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sums.recent[(r * kColumns + s) * kWidth + i] += values[i] * gradients[row][i];
      }
    }
  }

  GPUCONV_DEVICE void add(Strip strip) {
    if constexpr (kWidth == 1) add_pieces<14>(strip);
    add_pieces<7>(strip);
    if constexpr (kRows < 7) add_pieces<3>(strip);
    add_pieces<1>(strip);
  }
};

// What a thread sums. Channels-last tiles have the channel as the fastest index of a thread, and NCHW ones the worker.
struct Role {
  int channel, worker;
  int r, s;  // the patch's first tap
  bool active;
};

template <class Layout, int kRows, int kColumns>
GPUCONV_DEVICE Role role_of(const DepthwiseWgradParams& p, int thread) {
  const auto [upper, fastest] = divide(thread, Layout::kChannelsLast ? p.lanes : p.workers);
  const auto [local_patch, slower] = divide(upper, Layout::kChannelsLast ? p.workers : p.lanes);
  const int patch = blockIdx.y * p.block_patches + local_patch;
  const auto [patch_row, patch_column] = divide(patch, p.patch_columns);
  const auto [band, phase] = divide(patch_row, p.tap_phases);
  return {(Layout::kChannelsLast ? fastest : slower) * Layout::kWidth, Layout::kChannelsLast ? slower : fastest,
          band * kRows * p.tap_phases.value + phase, patch_column * kColumns,
          local_patch < p.block_patches && patch < p.patches};
}

template <class Layout, int kRows, int kColumns, class Sums>
GPUCONV_DEVICE void add_tile(Sums& patch, const DepthwiseWgradParams& p, const Tile& tile, const Role& role) {
  using T = typename Layout::Element;
  const DepthwiseAxis &rows = p.tiling.rows, &columns = p.tiling.columns;
  const int source = shared_corner<T>(p.source, tile.source) +
                     divide(role.channel, p.tiling.output_channels).quotient * p.source.channel;
  const char* output = dynamic_shared() + shared_corner<T>(p.output, tile.output) + role.channel * p.output.channel;
  const int first_row = tile.output.rows.first * rows.down + role.r * rows.dilation + rows.origin - rows.lift;
  const int first_column =
      tile.output.columns.first * columns.down + role.s * columns.dilation + columns.origin - columns.lift;
  const unsigned real_columns = (1u << min(columns.taps - role.s, kColumns)) - 1;
#pragma unroll 1
  for (int index = role.worker; index < p.items.count; index += p.workers.value) {
    const Item item = nth_item<Layout>(index, p.items, rows.spacing, p.strip);
    patch.sums.expect(p.strip);  // By all lanes alike, so that they settle together.
    if (!holds(tile.output, item)) continue;
    const int column = first_column + item.column * columns.down - tile.source.columns.first;
    unsigned staged_columns = 0;
#pragma unroll
    for (int s = 0; s < kColumns; ++s) {
      staged_columns |= unsigned(below(column + s * columns.dilation, tile.source.columns.count)) << s;
    }
    const int remaining = divide(tile.output.rows.count - item.row + rows.spacing.value - 1, rows.spacing).quotient;
    patch.add({{source + item.image * p.source.image + column * p.source.column,
                first_row + item.row * rows.down - tile.source.rows.first, rows.source_step, tile.source.rows.count,
                p.source.row},
               output + item.image * p.output.image + item.row * p.output.row + item.column * p.output.column,
               rows.spacing.value * p.output.row,
               min(remaining, p.strip),
               staged_columns & real_columns,
               columns.dilation * p.source.column});
  }
}

// Sums each patch over its workers, through shared memory, and writes it.
template <class Layout, int kRows, int kColumns, class Sums>
GPUCONV_DEVICE void write_patches(const Sums& patch, const DepthwiseWgradParams& p, const Range& channels, int split) {
  using T = typename Layout::Element;
  constexpr int kWidth = Layout::kWidth, kValues = (Sums::kTaps + 1) * kWidth, kPitch = kThreads + 1;
  float* table = reinterpret_cast<float*>(dynamic_shared());
#pragma unroll
  for (int value = 0; value < kValues; ++value) {
    store_shared(table + value * kPitch + threadIdx.x, patch.sums.total(value));
  }
  __syncthreads();  // Every thread's sums are in the table.
#pragma unroll 1
  for (int index = threadIdx.x; index < p.lanes.value * p.block_patches * kValues; index += kThreads) {
    const int value = index % kValues, tap = value / kWidth;
    const auto [local_patch, lane] = divide(index / kValues, p.lanes);
    const int first =
        local_patch * p.lanes.value * p.workers.value + lane * (Layout::kChannelsLast ? 1 : p.workers.value);
    const Role role = role_of<Layout, kRows, kColumns>(p, first);
    const int r = role.r + tap / kColumns * p.tap_phases.value, s = role.s + tap % kColumns;
    const bool is_bias = tap == Sums::kTaps;
    if (!role.active || role.channel >= channels.count) continue;
    if (is_bias ? role.r > 0 || role.s > 0 : r >= p.gradient.rows || s >= p.gradient.columns) continue;
    Select<kIsHalfWidth<T>, float, double> sum = 0;
#pragma unroll 4
    for (int worker = 0; worker < p.workers.value; ++worker) {
      sum += load_shared<float>(table + value * kPitch + first + worker * (Layout::kChannelsLast ? p.lanes.value : 1));
    }
    const int filter = channels.first + role.channel + value % kWidth;
    is_bias ? write_bias<T>(p.gradient, split, filter, sum) : write_tap<T>(p.gradient, split, filter, r, s, sum);
  }
}

template <class Layout, int kRows, int kColumns, bool kAdjacent>
__device__ void wgrad(const DepthwiseWgradParams& p) {
  using T = typename Layout::Element;
  const DepthwiseTiling& tiling = p.tiling;
  const auto [split, group_tile] = divide(blockIdx.x, tiling.group_tiles);
  const Role role = role_of<Layout, kRows, kColumns>(p, threadIdx.x);
  PatchSums<Layout, kRows, kColumns, kAdjacent> patch;
  clear_shared(0, p.zero_bytes);
  int place = split;
#pragma unroll 1
  for (; place < p.tiles; place += p.gradient.splits) {
    DepthwiseWgradParams phase = p;
    const int place_in_phase = enter_lattice<Layout>(phase, place);
    const DepthwiseAxis &rows = phase.tiling.rows, &columns = phase.tiling.columns;
    const Tile tile = locate(phase.tiling, group_tile, place_in_phase, p.source.padding_mode);
    load_box<T, Layout::kChannelsLast>(phase.source, tile.source, rows.sources, columns.sources);
    load_box<T, Layout::kChannelsLast>(phase.output, tile.output, rows.outputs, columns.outputs);
    await_boxes();
    if (role.active && role.channel < tile.output.channels.count)
      add_tile<Layout, kRows, kColumns>(patch, phase, tile, role);
    __syncthreads();  // The tile is used up, and may be overwritten.
  }
  // The block's place again, which the largest patch has no registers to keep.
  const Range channels = locate(tiling, group_tile, 0, PaddingMode::zeros).output.channels;
  write_patches<Layout, kRows, kColumns>(patch, p, channels, place % p.gradient.splits);
}

}  // namespace gpuconv::depthwise
