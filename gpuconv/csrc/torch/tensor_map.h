// Hopper's tensor maps. The planner describes one in its own 128 bytes; the driver encodes it once the address is
// known.
#pragma once

#include <cuda.h>

#include <cstring>

namespace gpuconv {

using EncodeTiled = decltype(&cuTensorMapEncodeTiled);

// The fields of TensorMap, in kernels/hopper/params.h, as the arrays that the driver takes.
struct TensorMapDescription {
  static constexpr int kRank = 5;

  void* address;
  cuuint64_t strides[kRank - 1];  // in bytes
  cuuint32_t sizes[kRank], box[kRank];
  int element_bytes;
};

inline CUresult encode_in_place(EncodeTiled encode, void* bytes) {
  TensorMapDescription d;
  std::memcpy(&d, bytes, sizeof(d));
  const cuuint64_t sizes[] = {d.sizes[0], d.sizes[1], d.sizes[2], d.sizes[3], d.sizes[4]};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  const auto type = d.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, d.kRank, d.address, sizes, d.strides, d.box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status == CUDA_SUCCESS) std::memcpy(bytes, &map, sizeof(map));
  return status;
}

}  // namespace gpuconv
