// A store to global memory whose instruction is fixed, for runs of stores that alternate with reads of shared memory.
//
// Through `step_bytes`, a plain store is generic: it might alias shared memory, so every read waits for the store
// before it. Without that, nvcc branches around each store, and may split it into words.
#pragma once

#include "ptx/memory.cuh"

namespace gpuconv {

#define GPUCONV_STORE_IF(store, ...)                                                                              \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.global." store "; }" ::"l"(target), "r"(int(active)), \
               __VA_ARGS__)

// Stores `value` `offset` elements into `output`, which this launch must not read back.
template <class T, class V>
GPUCONV_DEVICE void store_at(T* output, int offset, const V& value, bool active) {
  T* target = step_bytes(output, offset, sizeof(T));
  const Word<V> word = bit_cast<Word<V>>(value);
  if constexpr (sizeof(V) == 16) {
    GPUCONV_STORE_IF("v4.u32 [%0], {%2, %3, %4, %5}", "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w));
  } else if constexpr (sizeof(V) == 8) {
    GPUCONV_STORE_IF("v2.u32 [%0], {%2, %3}", "r"(word.x), "r"(word.y));
  } else if constexpr (sizeof(V) == 4) {
    GPUCONV_STORE_IF("u32 [%0], %2", "r"(word));
  } else {
    static_assert(sizeof(V) == 2);
    GPUCONV_STORE_IF("u16 [%0], %2", "h"(word));
  }
}

#undef GPUCONV_STORE_IF

}  // namespace gpuconv
