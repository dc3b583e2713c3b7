#pragma once

#include "igemm/params.h"

namespace gpuconv {

// A 5-D tensor, and the box that one copy takes from it, as rows of 128 swizzled bytes. Strides are in bytes.
// The launcher replaces these 128 bytes with the driver's encoding of them; the emulator reads them as they are.
struct alignas(64) TensorMap {
  const void* address;
  int64 stride1, stride2, stride3, stride4;
  int size0, size1, size2, size3, size4;
  int box0, box1, box2, box3, box4;
  int element_bytes;
};

struct HopperConvParams {
  TensorMap filter_map;  // (channel, s, r, filter, group); for strict float32, low parts follow as further groups.
  TensorMap input_map;   // (channel, group, w, h, n), for the boxed source.
  IgemmConvParams conv;
  int work_items, filter_stages;
  int pieces, barriers;  // Offsets into shared memory.
};

}  // namespace gpuconv
