// Loads, stores and asynchronous copies. Every address must be aligned to the size of its access.
#pragma once

#include "common/types.cuh"

namespace gpuconv {

// The built-in type that moves V in one instruction.
template <class V>
using Word = Select<sizeof(V) == 16, uint4,
                    Select<sizeof(V) == 8, uint2,
                           Select<sizeof(V) == 4, unsigned, Select<sizeof(V) == 2, unsigned short, unsigned char>>>>;

GPUCONV_DEVICE char* dynamic_shared() {
  extern __shared__ __align__(1024) char block_memory[];
  return block_memory;
}

GPUCONV_DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// From global memory that this launch does not write. Gives zeros, and reads nothing, where `active` is false.
template <class V>
GPUCONV_DEVICE V load_global(const void* source, bool active = true) {
  Word<V> word = {};
  if (active) word = __ldg(static_cast<const Word<V>*>(source));
  return bit_cast<V>(word);
}

template <class V>
GPUCONV_DEVICE void store_global(void* target, const V& value, bool active = true) {
  if (active) __stwb(static_cast<Word<V>*>(target), bit_cast<Word<V>>(value));
}

template <class V>
GPUCONV_DEVICE V load_shared(const void* source, bool active = true) {
  Word<V> word = {};
  if (active) word = *static_cast<const Word<V>*>(source);
  return bit_cast<V>(word);
}

template <class V>
GPUCONV_DEVICE void store_shared(void* target, const V& value, bool active = true) {
  if (active) *static_cast<Word<V>*>(target) = bit_cast<Word<V>>(value);
}

// Starts writing kBytes (4, 8 or 16) of shared memory: `source_bytes` from global memory, then zeros.
template <int kBytes>
GPUCONV_DEVICE void copy_async(void* target, const void* source, int source_bytes = kBytes) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source),
                 "r"(source_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(target)), "l"(source),
                 "n"(kBytes), "r"(source_bytes)
                 : "memory");
  }
}

// Closes a group of this thread's copies.
GPUCONV_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most the newest kPending of this thread's groups are in flight. Other threads also need a barrier.
template <int kPending>
GPUCONV_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace gpuconv
