// How tensor cores read their operands and round their sums.
#pragma once

#include <bit>
#include <cstdint>

#include "emulator.h"

namespace emulator {

template <Format kFormat>
constexpr int kPerRegister = kFormat == Format::tf32 ? 1 : 2;

// Element `index` of a run of registers.
template <Format kFormat>
float decode(const unsigned* registers, int index) {
  if constexpr (kFormat == Format::tf32) return std::bit_cast<float>(registers[index] & 0xffffe000);
  const uint16_t bits = registers[index / 2] >> 16 * (index % 2);
  if constexpr (kFormat == Format::bf16) return std::bit_cast<float>(unsigned(bits) << 16);
  return __builtin_bit_cast(_Float16, bits);
}

// Tensor cores round their running sum toward zero, which biases long sums.
inline float accumulate(float sum, float products) {
  constexpr uint64_t kFloatBits = ~0ull << (52 - 23);
  return float(std::bit_cast<double>(std::bit_cast<uint64_t>(double(sum) + products) & kFloatBits));
}

}  // namespace emulator
