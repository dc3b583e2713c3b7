// wgrad as an implicit GEMM on mma.sync. A block owns a tile of channels by filters, for one split of the pixels.
//
// With kHalo, a warp's fragments of A are the same 16 channels at several taps, all read from one patch. Otherwise
// they are adjacent channels, and each tap has blocks of its own.
#pragma once

#include "igemm/mainloop.cuh"
#include "igemm/planes.cuh"
#include "igemm/wgrad_work.cuh"

namespace gpuconv {

// A step is one tile of pixels. Shared memory holds a row of zeros, then a ring of stages: the gradient, then the
// input.
template <class T, class Tile, Source kSource, bool kHalo>
struct WgradFeed {
  static constexpr bool kGathers = kSource == Source::gathered, kUnrolls = !kHalo;
  static constexpr int kSliceDepth = 32 / sizeof(T), kPixels = kSlices * kSliceDepth;
  static constexpr int kTaps = kHalo ? Tile::kFragmentsM : 1, kChannels = Tile::kM / kTaps;
  static constexpr int kGatherChunks = sizeof(T) == 4 || Tile::kFragmentsM * Tile::kFragmentsN == 16 ? 8 : 4;
  // Each warp down the tile's rows sums the bias gradient of a share of its filters.
  static constexpr int kBiasFragments = (Tile::kFragmentsN + Tile::kWarpsM - 1) / Tile::kWarpsM;

  const IgemmWgradParams& p;
  const WgradWork& work;
  const HaloReader<kTaps> halo;
  BiasSums<T, kBiasFragments> bias;
  int ahead, present, ahead_stage = 0, stage = 0;
  PixelTile tile;

  GPUCONV_DEVICE WgradFeed(const IgemmWgradParams& p, const WgradWork& work)
      : p(p),
        work(work),
        halo(p, work, 0, warp_channel()),
        ahead(work.first_tile),
        present(ahead),
        tile(PixelTile::at(p.grid, present)) {
    if (kHalo && threadIdx.x < kRowChunks) store_shared(dynamic_shared() + 16 * threadIdx.x, Chunk{});
  }

  static GPUCONV_DEVICE int warp_channel() { return Tile::warp_m() * (Tile::kWarpM / kTaps); }
  static GPUCONV_DEVICE int warp_filter() { return Tile::warp_n() * Tile::kWarpN; }
  GPUCONV_DEVICE int pixels() const { return kHalo ? p.gradient.slots : kPixels; }

  GPUCONV_DEVICE char* gradient_rows(int index) const {
    return dynamic_shared() + p.shared.patches + index * p.shared.patch_bytes;
  }
  GPUCONV_DEVICE char* input_rows(int index) const { return gradient_rows(index) + pixels() * Tile::kN * sizeof(T); }
  // Two pairs of tables take turns, so that one is filled while the other may still be read.
  GPUCONV_DEVICE SlotEntry* gradient_table(int index) const {
    return reinterpret_cast<SlotEntry*>(dynamic_shared() + p.shared.tables) + index % 2u * (pixels() + p.input.slots);
  }
  GPUCONV_DEVICE SlotEntry* input_table(int index) const { return gradient_table(index) + pixels(); }

  GPUCONV_DEVICE auto gradient_loader() const {
    return PatchLoader<T, Tile::kThreads, Tile::kN / kPerRow<T>>{p.gradient, int(threadIdx.x), pixels()};
  }
  // Its threads are numbered from the block's middle, so that both tables are filled at once.
  GPUCONV_DEVICE auto input_loader(const PixelTile& at) const {
    const int thread = (threadIdx.x + Tile::kThreads / 2) % Tile::kThreads;
    return PatchLoader<T, Tile::kThreads, kChannels / kPerRow<T>>{p.input, thread,
                                                                  kHalo ? at.slots(p.grid, p.input) : kPixels};
  }

  GPUCONV_DEVICE void locate() const {
    if constexpr (kSource != Source::planes) {
      const int index = kGathers ? present : ahead;
      const PixelTile at = PixelTile::at(p.grid, index);
      gradient_loader().locate(gradient_table(index), p.grid, at, 0, 0);
      work.locate_input(input_loader(at), input_table(index), p, at);
    }
  }

  GPUCONV_DEVICE void fetch() {
    char *gradient = gradient_rows(ahead_stage), *input = input_rows(ahead_stage);
    if constexpr (kSource == Source::planes) {
      copy_planes<T, Tile::kThreads, Tile::kN, kPixels, false>(gradient, p.grid, p.gradient, ahead * kPixels,
                                                               work.group, work.first_filter);
      copy_planes<T, Tile::kThreads, kChannels, kPixels, false>(input, p.grid, p.input, ahead * kPixels, work.group,
                                                                work.first_channel);
    } else if constexpr (kSource == Source::copied) {
      gradient_loader().copy(gradient, pixels() * kRowBytes, gradient_table(ahead), work.group, work.first_filter);
      input_loader(PixelTile::at(p.grid, ahead))
          .copy(input, kPixels * kRowBytes, input_table(ahead), work.group, work.first_channel);
    }
    ++ahead;
    ahead_stage = next_in_ring(ahead_stage, kStages);
  }

  GPUCONV_DEVICE void gather() const {
    gradient_loader().template gather<kGatherChunks>(gradient_rows(0), pixels() * kRowBytes, gradient_table(present),
                                                     work.group, work.first_filter);
    input_loader(tile).template gather<kGatherChunks>(input_rows(0), kPixels * kRowBytes, input_table(present),
                                                      work.group, work.first_channel);
    __syncthreads();  // Both operands are whole.
  }

  GPUCONV_DEVICE int slices() const { return pixels() / kSliceDepth; }

  GPUCONV_DEVICE Chunk a(int slice, int i) const {
    if constexpr (kHalo) {
      return halo.read(input_rows(stage), dynamic_shared(), p, tile, slice, i);
    } else if constexpr (kSource == Source::planes) {
      return read_along<Side::a>(input_rows(stage), warp_channel() + 16 * i, slice);
    } else {
      return read_down<Side::a, T>(input_rows(stage), kPixels * kRowBytes, warp_channel() + 16 * i, slice);
    }
  }

  GPUCONV_DEVICE Chunk b(int slice, int j) const {
    if constexpr (kSource == Source::planes) {
      return read_along<Side::b>(gradient_rows(stage), warp_filter() + 16 * j, slice);
    } else {
      return read_down<Side::b, T>(gradient_rows(stage), pixels() * kRowBytes, warp_filter() + 16 * j, slice);
    }
  }

  static GPUCONV_DEVICE int first_bias_fragment() { return Tile::warp_m() * kBiasFragments; }
  GPUCONV_DEVICE bool sums_bias() const { return work.sums_bias(p) && first_bias_fragment() < Tile::kFragmentsN; }

  GPUCONV_DEVICE void advance() {
    if (sums_bias()) {
#pragma unroll 2
      for (int slice = 0; slice < slices(); ++slice) {
#pragma unroll
        for (int j = 0; j < kBiasFragments; ++j) bias.add(j, b(slice, first_bias_fragment() + j));
      }
    }
    tile = PixelTile::at(p.grid, ++present);
    if (!kGathers) stage = next_in_ring(stage, kStages);
  }
};

template <class Math, class Tile, Source kSource, bool kHalo>
__device__ void igemm_wgrad(const IgemmWgradParams& p) {
  using T = typename Math::Element;
  using Feed = WgradFeed<T, Tile, kSource, kHalo>;
  const WgradWork work(p, blockIdx.x, Feed::kChannels, Tile::kN, Feed::kTaps);
  Feed feed(p, work);
  typename Tile::Sums sums = {};
  mainloop<Math, Tile>(sums, feed, work.steps);
  const int first_channel = work.first_channel + Feed::warp_channel(),
            first_filter = work.first_filter + Feed::warp_filter();
#pragma unroll
  for (int i = 0; i < Tile::kFragmentsM; ++i) {
    store_wgrad<T>(sums[i], p, work, work.tap(p, kHalo ? i : 0), first_channel + (kHalo ? 0 : 16 * i), first_filter);
  }
  if (feed.sums_bias()) feed.bias.store(p, work, first_filter + 16 * Feed::first_bias_fragment());
}

}  // namespace gpuconv
