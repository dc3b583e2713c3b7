// Rings of stages between producer and consumer warps, and the consumers' main loop on wgmma.
#pragma once

#include "common/tensor_math.cuh"
#include "common/warp.cuh"
#include "hopper/descriptor.cuh"
#include "igemm/tile.cuh"
#include "ptx/barrier.cuh"
#include "ptx/wgmma.cuh"

namespace gpuconv {

constexpr int kWarpgroupWarps = 4, kWarpgroupThreads = kWarpgroupWarps * kWarpSize;

// One thread's place in a ring. Every stage has two barriers: one ends a phase when it is full, one when it is free.
struct Ring {
  static constexpr int kMostStages = 4, kBarriers = 2 * kMostStages;
  Barrier* barriers;
  int stages;
  int index = 0, parity = 0;

  GPUCONV_DEVICE void set_up(int producer_arrivals, int consumer_warps) const {
    for (int stage = 0; stage < stages; ++stage) {
      initialise(barriers + 2 * stage, producer_arrivals);
      initialise(barriers + 2 * stage + 1, consumer_warps);
    }
    fence_async_proxy();  // The copy engine signals them too.
  }

  GPUCONV_DEVICE Barrier* full() const { return barriers + 2 * index; }
  GPUCONV_DEVICE Barrier* free() const { return full() + 1; }
  GPUCONV_DEVICE void wait_full() const { wait(full(), parity); }
  GPUCONV_DEVICE void wait_free() const { wait(free(), parity ^ 1); }
  GPUCONV_DEVICE void advance() {
    if (++index == stages) index = 0, parity ^= 1;
  }
};

// One arrival that covers what every lane of the warp has done.
GPUCONV_DEVICE void arrive_as_warp(Barrier* barrier, bool active = true) {
  __syncwarp();
  arrive(barrier, active && lane_id() == 0);
}

template <class Value, int N>
GPUCONV_DEVICE void pin(Value (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(values[i]);
}

// A `Feed` supplies the operands of `steps` steps:
//
//   begin()       waits for the step's operands               b()        the descriptor of B's first slice
//   a(slice, i)   reads a fragment of A into registers        b_low()    that of its low parts, for strict float32
//   end()         moves on, and returns the barrier to arrive at once the step's products are done
//
// The products of kPending slices run on while the next slice of A is read into another set of registers.
template <class Math, int kPending, int kFragments, int kColumns, class Feed>
GPUCONV_DEVICE void wgmma_mainloop(float (&sums)[kFragments][kColumns][4], Feed& feed, int steps) {
  constexpr int kBuffers = kPending ? 4 : 1, kSlice = Feed::kDown ? kSliceDown : kSliceAlong;
  static_assert(kPending < kBuffers && Feed::kSlices % kBuffers == 0);
  Chunk a[kBuffers][kFragments];
  Barrier* previous = nullptr;
  pin(sums);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    feed.begin();
    const unsigned long long b = feed.b();
#pragma unroll
    for (int slice = 0; slice < Feed::kSlices; ++slice) {
      auto& fragments = a[slice % kBuffers];
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        fragments[i] = Math::prepare(feed.a(slice, i)).high;
        pin(fragments[i].at);
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kFragments; ++i)
        wgmma<typename Math::Element, Feed::kDown>(sums[i], fragments[i], b + slice * kSlice);
      wgmma_commit();
      wgmma_wait<kPending>();
      // All that is still pending now belongs to this step.
      if (slice == (kPending ? kPending - 1 : 0)) arrive_as_warp(previous, step > 0);
    }
    previous = feed.end();
  }
  wgmma_wait<0>();
  pin(sums);
  arrive_as_warp(previous, steps > 0);
}

// Strict float32. Tensor cores truncate as they accumulate, so they sum one step only, and its small terms first.
// While one warpgroup adds that up, the other keeps them busy.
template <class Math, int kColumns, class Feed>
GPUCONV_DEVICE void wgmma_split_mainloop(float (&sums)[1][kColumns][4], Feed& feed, int steps) {
  float products[kColumns][4] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    feed.begin();
    typename Math::Fragment a[Feed::kSlices];
#pragma unroll
    for (int slice = 0; slice < Feed::kSlices; ++slice) {
      a[slice] = Math::prepare(feed.a(slice, 0));
      pin(a[slice].high.at);
      pin(a[slice].low.at);
    }
    const unsigned long long high = feed.b(), low = feed.b_low();
    pin(products);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < Feed::kSlices; ++slice) {
      wgmma<float, false>(products, a[slice].low, high + slice * kSliceAlong, slice > 0);
      wgmma<float, false>(products, a[slice].high, low + slice * kSliceAlong);
    }
#pragma unroll
    for (int slice = 0; slice < Feed::kSlices; ++slice)
      wgmma<float, false>(products, a[slice].high, high + slice * kSliceAlong);
    wgmma_commit();
    wgmma_wait<0>();
    pin(products);
    arrive_as_warp(feed.end());
#pragma unroll
    for (int i = 0; i < 4 * kColumns; ++i) sums[0][i / 4][i % 4] += products[i / 4][i % 4];
  }
}

}  // namespace gpuconv
