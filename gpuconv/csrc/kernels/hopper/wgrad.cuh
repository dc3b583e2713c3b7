// wgrad of 16-bit types on wgmma. A block owns 64 channels by 64 filters at nine taps, for one split of the pixels.
//
// The first warpgroup loads each step's patch and gradients. Each of the three others takes three taps, whose fragments
// of A it reads from the one patch; the gradients are B, with the pixels running down its rows.
#pragma once

#include "hopper/pipeline.cuh"
#include "igemm/wgrad_loader.cuh"

namespace gpuconv {

template <class Math, Source kSource>
struct HopperWgrad {
  using T = typename Math::Element;
  static constexpr int kSlices = 8, kChannels = 64, kFilters = 64, kTaps = 9, kWarpTaps = 3, kConsumerWarps = 12;
  using Loader = WgradLoader<T, kWarpgroupThreads, kChannels, kFilters, true>;

  const IgemmWgradParams& p;
  const WgradWork& work;
  const Loader loader;
  Ring ring;

  // The barriers follow the loader's row of zeros.
  GPUCONV_DEVICE HopperWgrad(const IgemmWgradParams& p, const WgradWork& work)
      : p(p),
        work(work),
        loader{p, work},
        ring{reinterpret_cast<Barrier*>(dynamic_shared() + kRowBytes), p.shared.patch_buffers} {}

  static GPUCONV_DEVICE void publish(Barrier* full) {
    fence_async_proxy();
    arrive_as_warp(full);
  }

  // Copies are published a step late, so that two steps' are in flight. That needs a third stage: consumers free a
  // stage only after they have begun the next.
  GPUCONV_DEVICE void produce() {
    Barrier* unpublished = nullptr;
#pragma unroll 1
    for (int tile = work.first_tile; tile < work.first_tile + work.steps; ++tile, ring.advance()) {
      loader.locate(tile);
      sync_threads<1, kWarpgroupThreads>();  // The tables are whole.
      ring.wait_free();
      if constexpr (kSource == Source::gathered) {
        loader.template gather<4>(tile, ring.index);
        publish(ring.full());
      } else {
        loader.copy(tile, ring.index);
        commit_copies();
        wait_copies<1>();
        if (unpublished) publish(unpublished);
        unpublished = ring.full();
      }
    }
    wait_copies<0>();
    if (unpublished) publish(unpublished);
  }

  struct Feed {
    static constexpr bool kDown = true;
    static constexpr int kSlices = HopperWgrad::kSlices;
    HopperWgrad& block;
    const HaloReader<kWarpTaps> halo;
    const int bias_filter;  // The first of this warp's share of the bias gradient, or -1.
    BiasSums<T, 1> bias;

    GPUCONV_DEVICE const char* gradient() const { return block.loader.gradient_rows(block.ring.index); }
    GPUCONV_DEVICE void begin() const {
      block.ring.wait_full();
      __syncwarp();  // Lanes may leave a wait at different times, and what follows needs them together.
    }
    GPUCONV_DEVICE Chunk a(int slice, int i) const { return block.loader.read_halo(halo, block.ring.index, slice, i); }
    GPUCONV_DEVICE unsigned long long b() const { return describe_rows(shared_address(gradient())); }

    GPUCONV_DEVICE Barrier* end() {
      if (bias_filter >= 0) {
#pragma unroll 1
        for (int slice = 0; slice < kSlices; ++slice)
          bias.add(0, read_down<Side::b, T>(gradient(), 0, bias_filter, slice));
      }
      Barrier* free = block.ring.free();
      block.ring.advance();
      return free;
    }
  };

  GPUCONV_DEVICE void consume(int warp) {
    const int first_tap = warp / kWarpgroupWarps * kWarpTaps, channel = warp % kWarpgroupWarps * 16;
    Feed feed = {*this, {p, work, first_tap, channel}, work.sums_bias(p) && first_tap == 0 ? 16 * warp : -1};
    float sums[kWarpTaps][kFilters / 8][4] = {};
    // There are no registers for a second set of fragments; the other two warpgroups fill the gaps.
    wgmma_mainloop<Math, 0>(sums, feed, work.steps);
#pragma unroll
    for (int i = 0; i < kWarpTaps; ++i) {
      store_wgrad<T>(sums[i], p, work, work.tap(p, first_tap + i), work.first_channel + channel, work.first_filter);
    }
    if (feed.bias_filter >= 0) feed.bias.store(p, work, work.first_filter + feed.bias_filter);
  }
};

template <class Math, Source kSource>
__device__ void hopper_wgrad(const IgemmWgradParams& p) {
  using Block = HopperWgrad<Math, kSource>;
  const WgradWork work(p, blockIdx.x, Block::kChannels, Block::kFilters, Block::kTaps);
  Block block(p, work);
  if (threadIdx.x == 0) block.ring.set_up(kWarpgroupWarps, Block::kConsumerWarps);
  block.loader.write_zeros();
  __syncthreads();  // The barriers and the zeros are ready.
  // The four warpgroups start with 128 registers a thread, and share out the same sum.
  const int warp = uniform_warp();
  if (warp < kWarpgroupWarps) {
    shrink_registers<80>();
    block.produce();
  } else {
    grow_registers<144>();
    block.consume(warp - kWarpgroupWarps);
  }
}

}  // namespace gpuconv
