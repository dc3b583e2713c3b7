// The emulator's twin of kernels/ptx/shared_words.cuh.
#pragma once

#include "ptx/memory.cuh"

namespace gpuconv {

// Not 0, so that an address without it is out of bounds.
inline unsigned shared_origin() { return 1u << 24; }

inline unsigned pinned(unsigned value) { return value; }

template <int kBytes>
using SharedWord = Pack<unsigned, (kBytes + 3) / 4>;

template <int kBytes>
SharedWord<kBytes> load_shared_word(unsigned address, emulator::Site site = {}) {
  SharedWord<kBytes> word = {};
  emulator::load(emulator::Space::shared, &word, dynamic_shared() + int(address - shared_origin()), kBytes, true, site);
  return word;
}

template <int kBytes>
void store_shared_word(unsigned address, SharedWord<kBytes> word, bool active = true, emulator::Site site = {}) {
  char* target = dynamic_shared() + int(address - shared_origin());
  emulator::store(emulator::Space::shared, target, &word, kBytes, active, site);
}

}  // namespace gpuconv
