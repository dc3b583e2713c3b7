// The emulator's twin of kernels/ptx/memory.cuh.
#pragma once

#include "common/types.cuh"

namespace gpuconv {

using emulator::commit_copies;
using emulator::dynamic_shared;

inline unsigned shared_address(const void* pointer) { return static_cast<const char*>(pointer) - dynamic_shared(); }

template <class V>
V load_global(const void* source, bool active = true, emulator::Site site = {}) {
  V value;
  emulator::load(emulator::Space::global, &value, source, sizeof(V), active, site);
  return value;
}

template <int kBytes>
unsigned load_register(const void* source, bool active = true, emulator::Site site = {}) {
  unsigned word = 0;
  emulator::load(emulator::Space::global, &word, source, kBytes, active, site);
  return word;
}

template <class T>
T* step_bytes(T* pointer, int index, int stride) {
  return reinterpret_cast<T*>(reinterpret_cast<int64>(pointer) + int64(index) * stride);
}

template <class V>
void store_global(void* target, V value, bool active = true, emulator::Site site = {}) {
  emulator::store(emulator::Space::global, target, &value, sizeof(V), active, site);
}

template <class V>
V load_shared(const void* source, bool active = true, emulator::Site site = {}) {
  V value;
  emulator::load(emulator::Space::shared, &value, source, sizeof(V), active, site);
  return value;
}

template <class V>
void store_shared(void* target, V value, bool active = true, emulator::Site site = {}) {
  emulator::store(emulator::Space::shared, target, &value, sizeof(V), active, site);
}

template <int kBytes>
void copy_async(void* target, const void* source, int source_bytes = kBytes, bool active = true,
                emulator::Site site = {}) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  if (active) emulator::copy_async(target, source, kBytes, source_bytes, site);
}

template <int kPending>
void wait_copies() {
  emulator::wait_copies(kPending);
}

}  // namespace gpuconv
