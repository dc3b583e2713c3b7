// wgrad as an implicit GEMM on mma.sync. A block owns a tile of channels by filters, for one split of the pixels.
//
// With kHalo, a warp's fragments of A are the same 16 channels at several taps, all read from one patch. Otherwise
// they are adjacent channels, and each tap has blocks of its own.
#pragma once

#include "igemm/mainloop.cuh"
#include "igemm/planes.cuh"
#include "igemm/wgrad_loader.cuh"

namespace gpuconv {

template <class T, class Tile, Source kSource, bool kHalo>
struct WgradFeed {
  // The block with a halo has an SM to itself, so no other fills its waits: it gathers ahead, between its slices.
  static constexpr bool kInterleaves = kSource == Source::gathered && kHalo;
  static constexpr bool kGathers = kSource == Source::gathered && !kHalo, kUnrolls = !kHalo;
  static constexpr int kTaps = kHalo ? Tile::kFragmentsM : 1, kChannels = Tile::kM / kTaps, kPixels = kPerRow<T>;
  static constexpr int kRun = Gather<T, 4>::kChannels;
  // The warps that have the same filters share out their bias gradient.
  static constexpr int kBiasFragments = (Tile::kFragmentsN + Tile::kWarpsM - 1) / Tile::kWarpsM;

  const IgemmWgradParams& p;
  const WgradWork& work;
  const WgradLoader<T, Tile::kThreads, kChannels, Tile::kN, kHalo> loader;
  const HaloReader<kTaps> halo;
  BiasSums<T, kBiasFragments> bias;
  int tile;  // The next to load.
  int ahead_stage = 0, stage = 0;
  Gather<T, 4> batch;
  int item = 0, items = 0, batch_stage = 0;

  GPUCONV_DEVICE WgradFeed(const IgemmWgradParams& p, const WgradWork& work)
      : p(p), work(work), loader{p, work}, halo(p, work, 0, warp_channel()), tile(work.first_tile) {
    loader.write_zeros();
  }

  static GPUCONV_DEVICE int warp_channel() { return Tile::warp_m() * (Tile::kWarpM / kTaps); }
  static GPUCONV_DEVICE int warp_filter() { return Tile::warp_n() * Tile::kWarpN; }

  GPUCONV_DEVICE void locate() const {
    if constexpr (kSource != Source::planes) loader.locate(tile);
  }

  GPUCONV_DEVICE void fetch() {
    if constexpr (kGathers) return;
    if constexpr (kSource == Source::planes) {
      copy_planes<T, Tile::kThreads, Tile::kN, kPixels, false>(loader.gradient_rows(ahead_stage), p.grid, p.gradient,
                                                               tile * kPixels, work.group, work.first_filter);
      copy_planes<T, Tile::kThreads, kChannels, kPixels, false>(loader.input_rows(ahead_stage), p.grid, p.input,
                                                                tile * kPixels, work.group, work.first_channel);
    } else if constexpr (kSource == Source::copied) {
      loader.copy(tile, ahead_stage);
    } else {
      loader.write_pixel_slots(tile, ahead_stage);
      item = threadIdx.x, items = loader.template items<kRun>(tile), batch_stage = ahead_stage;
    }
    ++tile;
    ahead_stage = next_in_ring(ahead_stage, kStages);
  }

  GPUCONV_DEVICE void gather() {
    loader.template gather<kGatherChunks<T, Tile>>(tile++, 0);
    __syncthreads();  // Both operands are whole.
  }

  GPUCONV_DEVICE void next_batch() {
    batch.store();
    if (item < items) batch.load(loader.template item<kRun>(item, tile - 1, batch_stage));
    item += Tile::kThreads;
  }

  // Two slices take about as long as a load.
  GPUCONV_DEVICE void before_slice(int slice) {
    if (kInterleaves && slice % 2 == 0) next_batch();
  }

  GPUCONV_DEVICE void finish_fetch() {
    if constexpr (kInterleaves) {
#pragma unroll 1
      while (item < items) next_batch();
      batch.store();
    }
  }

  GPUCONV_DEVICE int slices() const { return loader.pixels() / unsigned(kPixels / kSlices); }

  GPUCONV_DEVICE Chunk a(int slice, int i) const {
    if constexpr (kHalo) {
      return loader.read_halo(halo, stage, slice, i);
    } else {
      return read<Side::a>(loader.input_rows(stage), warp_channel() + 16 * i, slice);
    }
  }

  GPUCONV_DEVICE Chunk b(int slice, int j) const {
    return read<Side::b>(loader.gradient_rows(stage), warp_filter() + 16 * j, slice);
  }

  template <Side kSide>
  GPUCONV_DEVICE Chunk read(const char* rows, int first, int slice) const {
    if constexpr (kSource == Source::planes) {
      return read_along<kSide>(rows, first, slice);
    } else {
      return read_down<kSide, T>(rows, loader.block_bytes(), first, slice);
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
  // The shuffle makes the compiler find the taps afresh, instead of holding them in registers through the main loop.
  const WgradWork again(p, __shfl_sync(kFullWarp, blockIdx.x, 0), Feed::kChannels, Tile::kN, Feed::kTaps);
  const int first_channel = work.first_channel + Feed::warp_channel(),
            first_filter = work.first_filter + Feed::warp_filter();
#pragma unroll
  for (int i = 0; i < Tile::kFragmentsM; ++i) {
    store_wgrad<T>(sums[i], p, work, again.tap(p, kHalo ? i : 0), first_channel + (kHalo ? 0 : 16 * i), first_filter);
  }
  if (feed.sums_bias()) feed.bias.store(p, work, first_filter + 16 * Feed::first_bias_fragment());
}

}  // namespace gpuconv
