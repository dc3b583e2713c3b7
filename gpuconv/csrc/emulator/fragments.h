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

// The 16-bit element that ldmatrix delivers: `row` is the lane that gave its address.
constexpr Position ldmatrix_position(int lane, int value, bool transpose) {
  const int matrix = value / 2, major = lane / 4, minor = lane % 4 * 2 + value % 2;
  return transpose ? Position{8 * matrix + minor, major} : Position{8 * matrix + major, minor};
}

}  // namespace emulator
