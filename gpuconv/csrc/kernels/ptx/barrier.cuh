// Barriers in shared memory, and the copies that complete on them (sm_90).
#pragma once

#include "ptx/memory.cuh"

namespace gpuconv {

// A phase ends when its arrivals, and the bytes that they announced, are all in.
struct alignas(8) Barrier {
  unsigned long long state;
};

GPUCONV_DEVICE void initialise(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

// Orders this thread's earlier writes to shared memory before later accesses by wgmma and the copy engine.
GPUCONV_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A branch between two products would make ptxas serialise them, so the condition is a predicate.
GPUCONV_DEVICE void arrive(Barrier* barrier, bool active = true) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                   shared_address(barrier)),
               "r"(int(active))
               : "memory");
}

GPUCONV_DEVICE void arrive_expecting(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

// Arrives once all of this thread's cp.async copies so far have landed.
GPUCONV_DEVICE void arrive_after_copies(Barrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Waits for the end of the phase with this parity. A fresh barrier counts as having ended an odd one.
GPUCONV_DEVICE void wait(Barrier* barrier, int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// __syncthreads for kThreads threads, in whole warps. Barrier 0 is __syncthreads' own.
template <int kId, int kThreads>
GPUCONV_DEVICE void sync_threads() {
  asm volatile("bar.sync %0, %1;" ::"n"(kId), "n"(kThreads) : "memory");
}

// Starts copying the box at these coordinates of a 5-D tensor map to `target`, which is aligned to 1024 bytes.
// Whatever lies outside the tensor arrives as zeros, and counts towards the barrier's bytes.
GPUCONV_DEVICE void copy_box(void* target, const void* map, Barrier* barrier, int c0, int c1, int c2, int c3, int c4) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6, %7}], "
      "[%2];" ::"r"(shared_address(target)),
      "l"(map), "r"(shared_address(barrier)), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4)
      : "memory");
}

}  // namespace gpuconv
