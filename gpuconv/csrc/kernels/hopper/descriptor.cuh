// How wgmma finds its operand B: 128-byte rows whose swizzle key is their index, from a 1024-byte boundary.
#pragma once

#include "common/types.cuh"

namespace gpuconv {

// Addresses and strides count 16-byte units. The leading stride, at bit 16, goes unused: a row holds all of a product's
// terms (or, with the terms running down, all 64 of its columns).
GPUCONV_DEVICE constexpr unsigned long long describe_rows(unsigned address) {
  constexpr unsigned long long kEightRows = 1024 / 16, kSwizzle128 = 1;
  return (address & 0x3ffff) / 16 | 1ull << 16 | kEightRows << 32 | kSwizzle128 << 62;
}

// What the next slice adds to a descriptor: 32 bytes along the rows, or 16 rows down.
constexpr int kSliceAlong = 32 / 16, kSliceDown = 16 * 128 / 16;

}  // namespace gpuconv
