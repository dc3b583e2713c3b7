// wgrad's operands in shared memory. A step is one tile of pixels.
//
// Memory begins with a row of zeros. A stage holds the output gradients, then the input's patch; both have a row per
// pixel, in blocks of a row's worth of channels.
#pragma once

#include "igemm/wgrad_work.cuh"

namespace gpuconv {

// Where a lane's fragments of A lie relative to its pixel's slot, for 16 channels of a 16-bit type at kTaps taps.
template <int kTaps>
struct HaloReader {
  int offsets[kTaps];

  GPUCONV_DEVICE HaloReader(const IgemmWgradParams& p, const WgradWork& work, int first_tap, int first_channel) {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const WgradTap tap = work.tap(p, first_tap + i);
      const int key = lane_id() + tap.slot_r * p.grid.tile_columns.value + tap.slot_s;
      offsets[i] = (tap.slot_r * p.input.pitch.value + tap.slot_s) * kRowBytes +
                   swizzle(transposed_chunk<Side::a>(first_channel), key);
    }
  }
};

// Loading is done by the block's first kThreads threads.
template <class T, int kThreads, int kChannels, int kFilters, bool kHalo>
struct WgradLoader {
  const IgemmWgradParams& p;
  const WgradWork& work;

  GPUCONV_DEVICE int pixels() const { return kHalo ? p.gradient.slots : kPerRow<T>; }
  GPUCONV_DEVICE int block_bytes() const { return pixels() * kRowBytes; }
  GPUCONV_DEVICE char* gradient_rows(int stage) const {
    return dynamic_shared() + p.shared.patches + stage * p.shared.patch_bytes;
  }
  GPUCONV_DEVICE char* input_rows(int stage) const {
    return gradient_rows(stage) + kFilters / kPerRow<T> * block_bytes();
  }

  // Two pairs of tables take turns, so that one is filled while the other may still be read.
  GPUCONV_DEVICE SlotEntry* gradient_table(int tile) const {
    return reinterpret_cast<SlotEntry*>(dynamic_shared() + p.shared.tables) + tile % 2u * (pixels() + p.input.slots);
  }
  GPUCONV_DEVICE SlotEntry* input_table(int tile) const { return gradient_table(tile) + pixels(); }
  // With a halo, each stage also has the offset in shared memory of every pixel's slot, or 0 for one outside the image.
  GPUCONV_DEVICE int* pixel_slots(int stage) const {
    return reinterpret_cast<int*>(input_table(1) + p.input.slots) + stage * pixels();
  }

  GPUCONV_DEVICE auto gradient() const {
    return PatchLoader<T, kThreads, kFilters / kPerRow<T>>{p.gradient, int(threadIdx.x), pixels()};
  }
  // Its threads are numbered from the middle, so that both tables are filled at once.
  GPUCONV_DEVICE auto input(int tile) const {
    const int slots = kHalo ? PixelTile::at(p.grid, tile).slots(p.grid, p.input) : pixels();
    return PatchLoader<T, kThreads, kChannels / kPerRow<T>>{p.input, int((threadIdx.x + kThreads / 2) % kThreads),
                                                            slots};
  }

  GPUCONV_DEVICE void write_zeros() const {
    if (kHalo && threadIdx.x < kRowChunks) store_shared(dynamic_shared() + 16 * threadIdx.x, Chunk{});
  }

  GPUCONV_DEVICE void locate(int tile) const {
    const PixelTile at = PixelTile::at(p.grid, tile);
    gradient().locate(gradient_table(tile), p.grid, at, 0, 0);
    input(tile).locate(input_table(tile), p.grid, at, work.group_r * p.rows.dilation - p.rows.padding,
                       work.group_s * p.columns.dilation - p.columns.padding);
  }

  GPUCONV_DEVICE void write_pixel_slots(int tile, int stage) const {
    if (!kHalo || threadIdx.x >= pixels()) return;
    const PixelTile at = PixelTile::at(p.grid, tile);
    const Pixel pixel = at.pixel(p.grid, threadIdx.x);
    const int offset = int(input_rows(stage) - dynamic_shared()) + at.slot_of(p.input, pixel) * kRowBytes;
    store_shared(pixel_slots(stage) + threadIdx.x, pixel.valid ? offset : 0);
  }

  GPUCONV_DEVICE void copy(int tile, int stage) const {
    gradient().copy(gradient_rows(stage), block_bytes(), gradient_table(tile), work.group, work.first_filter);
    input(tile).copy(input_rows(stage), block_bytes(), input_table(tile), work.group, work.first_channel);
    write_pixel_slots(tile, stage);
  }

  // The items of both operands make one list, which fills whole rounds of the threads better than two would.
  template <int kRun>
  GPUCONV_DEVICE int items(int tile) const {
    return gradient().template items<kRun>() + input(tile).template items<kRun>();
  }

  template <int kRun>
  GPUCONV_DEVICE GatherItem item(int index, int tile, int stage) const {
    const int first_input = gradient().template items<kRun>();
    if (index < first_input) {
      return gradient().template item<kRun>(index, gradient_rows(stage), block_bytes(), gradient_table(tile),
                                            work.group, work.first_filter);
    }
    return input(tile).template item<kRun>(index - first_input, input_rows(stage), block_bytes(), input_table(tile),
                                           work.group, work.first_channel);
  }

  template <int kChunks>
  GPUCONV_DEVICE void gather(int tile, int stage) const {
    constexpr int kRun = Gather<T, kChunks>::kChannels;
#pragma unroll 1
    for (int index = threadIdx.x; index < items<kRun>(tile); index += kThreads) {
      Gather<T, kChunks> gather;
      gather.load(item<kRun>(index, tile, stage));
      gather.store();
    }
    write_pixel_slots(tile, stage);
  }

  // A pixel outside the image has a zero gradient, but its slots may hold a neighbour's NaN: it reads the zeros.
  template <int kTaps>
  GPUCONV_DEVICE Chunk read_halo(const HaloReader<kTaps>& halo, int stage, int slice, int i) const {
    const int slot = pixel_slots(stage)[16 * slice + transposed_row<Side::a>()];
    return load_matrices<true>(dynamic_shared() + slot + (halo.offsets[i] & (slot ? ~0 : kRowBytes - 1)));
  }
};

}  // namespace gpuconv
