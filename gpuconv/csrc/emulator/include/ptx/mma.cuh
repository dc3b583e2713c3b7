// The emulator's twin of kernels/ptx/mma.cuh.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/memory.cuh"

namespace gpuconv {

template <bool kTranspose>
Chunk load_matrices(const void* row, emulator::Site site = {}) {
  Chunk matrices;
  emulator::load_matrices(matrices.at, row, kTranspose, site);
  return matrices;
}

template <class T>
void mma(float (&sum)[4], const Chunk& a, unsigned b0, unsigned b1, emulator::Site site = {}) {
  emulator::mma(kFormat<T>, sum, a.at, b0, b1, site);
}

}  // namespace gpuconv
