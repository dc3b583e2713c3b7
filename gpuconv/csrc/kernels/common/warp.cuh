// A thread's warp.
#pragma once

#include "common/types.cuh"

namespace gpuconv {

// Through a shuffle, so that the compiler knows that all lanes agree on it, and on every branch that depends on it.
GPUCONV_DEVICE int uniform_warp() { return __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0); }

}  // namespace gpuconv
