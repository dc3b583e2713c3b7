// Patches that do not overlap are a matrix already, but for the order of its elements. This copies an image to that
// matrix, or with `folds` the matrix to the image.
#pragma once

#include "common/index.cuh"
#include "ptx/memory.cuh"
#include "stem/params.h"

namespace gpuconv {

GPUCONV_DEVICE int64 unfolded_offset(const UnfoldParams& p, int index) {
  int64 offset = 0;
  const auto take = [&](const UnfoldDimension& dimension) {
    offset += take_coordinate(index, dimension.size) * dimension.stride;
  };
  take(p.first), take(p.second), take(p.third), take(p.fourth), take(p.fifth);
  return offset + index * p.last_stride;
}

template <class Piece, int kPerThread>
__device__ void unfold_patches(const UnfoldParams& p) {
  Piece pieces[kPerThread];
  Piece* targets[kPerThread];
  const int first = blockIdx.x * kPerThread * blockDim.x + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int index = min(first + i * int(blockDim.x), p.count - 1);
    Piece* in_image = static_cast<Piece*>(p.image) + unfolded_offset(p, index);
    Piece* in_matrix = static_cast<Piece*>(p.matrix) + index;
    pieces[i] = load_global<Piece>(p.folds ? in_matrix : in_image);
    targets[i] = p.folds ? in_image : in_matrix;
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) store_global(targets[i], pieces[i], first + i * int(blockDim.x) < p.count);
}

}  // namespace gpuconv
