// Shared memory by 32-bit address, for inner loops that move single elements. Through a pointer, the compiler adds the
// base of shared memory again for every access.
#pragma once

#include "ptx/memory.cuh"

namespace gpuconv {

// The address of `dynamic_shared()`.
GPUCONV_DEVICE unsigned shared_origin() { return shared_address(dynamic_shared()); }

// The same value, which the compiler must now keep in a register and cannot take apart.
GPUCONV_DEVICE unsigned pinned(unsigned value) {
  asm("" : "+r"(value));
  return value;
}

// A value of under 4 bytes comes back in the low bits of a register.
template <int kBytes>
using SharedWord = Pack<unsigned, (kBytes + 3) / 4>;

template <int kBytes>
GPUCONV_DEVICE SharedWord<kBytes> load_shared_word(unsigned address) {
  SharedWord<kBytes> word;
  if constexpr (kBytes == 16) {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                 : "r"(address)
                 : "memory");
  } else if constexpr (kBytes == 8) {
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(word[0]), "=r"(word[1]) : "r"(address) : "memory");
  } else if constexpr (kBytes == 4) {
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word[0]) : "r"(address) : "memory");
  } else if constexpr (kBytes == 2) {
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(word[0]) : "r"(address) : "memory");
  } else {
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(word[0]) : "r"(address) : "memory");
  }
  return word;
}

#define GPUCONV_STORE_IF(store, ...)                                                                               \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.shared." store "; }" ::"r"(address), "r"(int(active)), \
               __VA_ARGS__                                                                                         \
               : "memory")

template <int kBytes>
GPUCONV_DEVICE void store_shared_word(unsigned address, const SharedWord<kBytes>& word, bool active = true) {
  if constexpr (kBytes == 16) {
    GPUCONV_STORE_IF("v4.u32 [%0], {%2, %3, %4, %5}", "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3]));
  } else if constexpr (kBytes == 8) {
    GPUCONV_STORE_IF("v2.u32 [%0], {%2, %3}", "r"(word[0]), "r"(word[1]));
  } else if constexpr (kBytes == 4) {
    GPUCONV_STORE_IF("u32 [%0], %2", "r"(word[0]));
  } else if constexpr (kBytes == 2) {
    GPUCONV_STORE_IF("u16 [%0], %2", "r"(word[0]));
  } else {
    GPUCONV_STORE_IF("u8 [%0], %2", "r"(word[0]));
  }
}

#undef GPUCONV_STORE_IF

}  // namespace gpuconv
