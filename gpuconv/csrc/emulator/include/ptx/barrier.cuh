// The emulator's twin of kernels/ptx/barrier.cuh.
#pragma once

#include "ptx/memory.cuh"

namespace gpuconv {

struct alignas(8) Barrier {
  unsigned long long state;
};

using emulator::fence_async_proxy;

inline void initialise(Barrier* barrier, int arrivals, emulator::Site site = {}) {
  emulator::initialise_barrier(barrier, arrivals, site);
}
inline void arrive(Barrier* barrier, bool active = true, emulator::Site site = {}) {
  if (active) emulator::arrive(barrier, 0, site);
}
inline void arrive_expecting(Barrier* barrier, int bytes, emulator::Site site = {}) {
  emulator::arrive(barrier, bytes, site);
}
inline void arrive_after_copies(Barrier* barrier, emulator::Site site = {}) {
  emulator::arrive_after_copies(barrier, site);
}
inline void wait(Barrier* barrier, int parity, emulator::Site site = {}) {
  emulator::wait_barrier(barrier, parity, site);
}

template <int kId, int kThreads>
void sync_threads(emulator::Site site = {}) {
  emulator::sync_named(kId, kThreads, site);
}

inline void copy_box(void* target, const void* map, Barrier* barrier, int c0, int c1, int c2, int c3, int c4,
                     emulator::Site site = {}) {
  const int corner[] = {c0, c1, c2, c3, c4};
  emulator::copy_box(target, map, barrier, corner, site);
}

}  // namespace gpuconv
