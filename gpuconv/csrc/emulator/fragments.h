// Which matrix element each lane's registers hold, as the PTX ISA defines it. The tests compare this with CuTe.
#pragma once

namespace emulator {

struct Position {
  int row, column;
};

// `value` counts a lane's elements in register order, and a register holds `kPacked` of them.
template <int kPacked>
constexpr Position a_position(int lane, int value) {
  const int reg = value / kPacked;
  return {lane / 4 + 8 * (reg % 2), (lane % 4 + 4 * (reg / 2)) * kPacked + value % kPacked};
}

// B is indexed [k][n].
template <int kPacked>
constexpr Position b_position(int lane, int value) {
  return {(lane % 4 + 4 * (value / kPacked)) * kPacked + value % kPacked, lane / 4};
}

constexpr Position sum_position(int lane, int value) { return {lane / 4 + 8 * (value / 2), lane % 4 * 2 + value % 2}; }

// wgmma repeats that for every 8 columns.
constexpr Position wide_sum_position(int lane, int value) {
  const Position at = sum_position(lane, value % 4);
  return {at.row, value / 4 * 8 + at.column};
}

// The 16-bit element that ldmatrix delivers: `row` is the lane that gave its address.
constexpr Position ldmatrix_position(int lane, int value, bool transpose) {
  const int matrix = value / 2, major = lane / 4, minor = lane % 4 * 2 + value % 2;
  return transpose ? Position{8 * matrix + minor, major} : Position{8 * matrix + major, minor};
}

// Hardware swizzles by address: bits 7 to 9 are XORed into bits 4 to 6.
constexpr unsigned swizzle_128(unsigned address) { return address ^ (address >> 3 & 0x70); }

// Where element [k][n] of wgmma's B lies, for a descriptor with the 128-byte swizzle.
constexpr unsigned b_address(unsigned long long descriptor, bool down, int element_bytes, int k, int n) {
  const unsigned start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16;
  const unsigned stride = (descriptor >> 32 & 0x3fff) * 16;
  const int row = down ? k : n, byte = (down ? n : k) * element_bytes;
  return swizzle_128(start + row / 8 * stride + row % 8 * 128 + byte / 128 * leading + byte % 128);
}

}  // namespace emulator
