// The emulator's twin of kernels/ptx/store_at.cuh.
#pragma once

#include "ptx/memory.cuh"

namespace gpuconv {

template <class T, class V>
void store_at(T* output, int offset, V value, bool active, emulator::Site site = {}) {
  store_global(step_bytes(output, offset, sizeof(T)), value, active, site);
}

}  // namespace gpuconv
