// What one block of fprop or dgrad computes, and the order of its steps.
//
// A strided dgrad splits into phases: the outputs with one remainder modulo the stride. Each phase is a stride-1
// convolution with a subset of the taps, reversed, so no inserted zero is ever multiplied.
#pragma once

#include "igemm/patch.cuh"

namespace gpuconv {

// The taps that a block sums along one axis. For output o, tap t reads input o * step + origin + t * spacing.
struct Taps {
  int count, origin, spacing;
  int first, filter_step;  // Tap t is the filter's first + t * filter_step.
  int phase;               // Output o is written at o * phases + phase.

  static GPUCONV_DEVICE Taps forward(const TapAxis& axis) { return {axis.taps, -axis.padding, axis.dilation, 0, 1, 0}; }

  // Phases are numbered by their lowest tap. Where stride and dilation share a factor, the numbers from `phase_period`
  // on are the remainders that no tap reaches.
  static GPUCONV_DEVICE Taps backward(const TapAxis& axis, int index) {
    const int stride = axis.phases.value, period = axis.phase_period.value;
    const auto [unreached, lowest] = divide(index, axis.phase_period);
    const int count = unreached ? 0 : divide(axis.taps - lowest + period - 1, axis.phase_period).quotient;
    const int bias = divide(axis.padding, axis.phases).quotient + 1;  // Keeps the dividend positive.
    const auto [shift, phase] = divide(lowest * axis.dilation + unreached - axis.padding + bias * stride, axis.phases);
    return {count, bias - shift - (count - 1) * axis.spacing, axis.spacing, lowest + (count - 1) * period, -period,
            phase};
  }
};

struct ConvWork {
  PixelTile tile;
  Taps rows, columns;
  int group, first_filter, split, first_channel, end_channel;

  // Work that shares input pixels is adjacent, so it meets them in L2.
  GPUCONV_DEVICE ConvWork(const IgemmConvParams& p, int index, int tile_filters) {
    first_filter = take_coordinate(index, p.filter_tiles) * tile_filters;
    columns =
        p.transposed ? Taps::backward(p.columns, take_coordinate(index, p.columns.phases)) : Taps::forward(p.columns);
    rows = p.transposed ? Taps::backward(p.rows, take_coordinate(index, p.rows.phases)) : Taps::forward(p.rows);
    group = take_coordinate(index, p.groups);
    split = take_coordinate(index, p.splits);
    tile = PixelTile::at(p.grid, index);
    first_channel = split * p.split_channels;
    end_channel = min(first_channel + p.split_channels, p.input.channels);
  }

  template <class T>
  GPUCONV_DEVICE int steps() const {
    return rows.count * columns.count * ceil_div<unsigned>(end_channel - first_channel, kPerRow<T>);
  }
};

// A step is one tap over a row's worth of channels. From the outside in: groups of taps, channels, a group's taps.
template <class T>
struct ConvStep {
  int channel;
  int group_r = 0, group_s = 0, r = 0, s = 0;
  int slot_r = 0, slot_s = 0;  // The tap's place in the patch.

  GPUCONV_DEVICE bool starts_patch() const { return r == group_r && s == group_s; }
  GPUCONV_DEVICE bool starts_group(const ConvWork& work) const {
    return starts_patch() && channel == work.first_channel;
  }
  GPUCONV_DEVICE int depth(const ConvWork& work) const { return min(work.end_channel - channel, kPerRow<T>); }
  GPUCONV_DEVICE int filter_r(const ConvWork& work) const { return work.rows.first + r * work.rows.filter_step; }
  GPUCONV_DEVICE int filter_s(const ConvWork& work) const { return work.columns.first + s * work.columns.filter_step; }

  GPUCONV_DEVICE int row_origin(const ConvWork& work) const { return work.rows.origin + group_r * work.rows.spacing; }
  GPUCONV_DEVICE int column_origin(const ConvWork& work) const {
    return work.columns.origin + group_s * work.columns.spacing;
  }

  template <class Loader>
  GPUCONV_DEVICE void locate(const Loader& loader, SlotEntry* table, const IgemmConvParams& p,
                             const ConvWork& work) const {
    loader.locate(table, p.grid, work.tile, row_origin(work), column_origin(work));
  }

  GPUCONV_DEVICE void advance(const IgemmConvParams& p, const ConvWork& work) {
    s += p.columns.period, slot_s += p.columns.tap_slots;
    if (s < work.columns.count) return;
    s = group_s, slot_s = 0;
    r += p.rows.period, slot_r += p.rows.tap_slots;
    if (r < work.rows.count) return;
    slot_r = 0;
    channel += kPerRow<T>;
    if (channel >= work.end_channel) {
      channel = work.first_channel;
      if (++group_s == min(p.columns.period, work.columns.count)) group_s = 0, ++group_r;
    }
    r = group_r, s = group_s;
  }
};

// Reads a warp's fragments of A, whose rows are tile pixels, from a patch.
template <int kFragments>
struct PatchReader {
  int rows[kFragments];

  GPUCONV_DEVICE PatchReader(const IgemmConvParams& p, const PixelTile& tile, int first_pixel) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const Pixel pixel = tile.pixel(p.grid, first_pixel + 16 * i + fragment_row<Side::a>());
      rows[i] = pixel.valid ? tile.slot_of(p.input, pixel) * kRowBytes : 0;
    }
  }

  template <class Step>
  GPUCONV_DEVICE Chunk read(const char* patch, const IgemmConvParams& p, const Step& step, int slice, int i) const {
    const int key = lane_id() + step.slot_r * p.grid.tile_columns.value + step.slot_s;
    const int tap = (step.slot_r * p.input.pitch.value + step.slot_s) * kRowBytes;
    return load_matrices<false>(patch + (tap + swizzle(fragment_chunk<Side::a>(slice), key)) + rows[i]);
  }
};

}  // namespace gpuconv
