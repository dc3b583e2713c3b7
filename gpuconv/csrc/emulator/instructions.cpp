// Models of the warp-wide instructions and the conversions.
#include "arithmetic.h"
#include "fragments.h"
#include "runtime.h"

namespace emulator {
namespace {

template <class Operands>
Operands& whole_warp(void* const* lanes, int lane) {
  if (!lanes[lane]) fail({}, "lane %d is missing from an instruction that needs the whole warp", lane);
  return *static_cast<Operands*>(lanes[lane]);
}

struct MmaOperands {
  float* sum;
  const unsigned* a;
  unsigned b[2];
};

template <Format kFormat>
void multiply(void* const* lanes) {
  constexpr int kPacked = kPerRegister<kFormat>, kDepth = 8 * kPacked;
  using Row = float __attribute__((vector_size(8 * sizeof(float))));
  count_product(16 * 8 * kDepth);
  float a[16][kDepth];
  Row b[kDepth], products[16] = {};
#pragma GCC unroll 32
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& operands = whole_warp<MmaOperands>(lanes, lane);
    for (int value = 0; value < 4 * kPacked; ++value) {
      const auto [m, k] = a_position<kPacked>(lane, value);
      a[m][k] = decode<kFormat>(operands.a, value);
    }
    for (int value = 0; value < 2 * kPacked; ++value) {
      const auto [k, n] = b_position<kPacked>(lane, value);
      b[k][n] = decode<kFormat>(operands.b, value);
    }
  }
  for (int k = 0; k < kDepth; ++k) {
    for (int m = 0; m < 16; ++m) products[m] += a[m][k] * b[k];
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    float* sum = static_cast<MmaOperands*>(lanes[lane])->sum;
    for (int value = 0; value < 4; ++value) {
      const auto [m, n] = sum_position(lane, value);
      sum[value] = accumulate(sum[value], products[m][n]);
    }
  }
}

struct MatrixOperands {
  unsigned* registers;
  const uint16_t* row;
};

template <bool kTranspose>
void distribute(void* const* lanes) {
  const uint16_t* rows[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) rows[lane] = whole_warp<MatrixOperands>(lanes, lane).row;
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto element = [&](int value) {
      const auto [row, column] = ldmatrix_position(lane, value, kTranspose);
      return unsigned(rows[row][column]);
    };
    unsigned* registers = static_cast<MatrixOperands*>(lanes[lane])->registers;
    for (int i = 0; i < 4; ++i) registers[i] = element(2 * i) | element(2 * i + 1) << 16;
  }
}

struct ShuffleOperands {
  unsigned long long value, result;
  int source_lane;
};

}  // namespace

float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

unsigned short round_to(Format format, float value) {
  if (value != value) return 0x7fff;
  if (format == Format::f16) return __builtin_bit_cast(unsigned short, _Float16(value));
  const unsigned bits = std::bit_cast<unsigned>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

void mma(Format format, float* sum, const unsigned* a, unsigned b0, unsigned b1, Site site) {
  static constexpr void (*kModels[])(void* const*) = {multiply<Format::f16>, multiply<Format::bf16>,
                                                      multiply<Format::tf32>};
  MmaOperands operands = {sum, a, {b0, b1}};
  converge(~0u, &operands, kModels[int(format)], site);
}

void load_matrices(unsigned* registers, const void* row, bool transpose, Site site) {
  check_alignment(row, 16, site);
  if (products_in_flight) check_registers(registers, 16, true, site);
  check_shared(row, 16, false, site);
  if (launch->counting) count(Access::ldmatrix, row, 16, site);
  MatrixOperands operands = {registers, static_cast<const uint16_t*>(row)};
  converge(~0u, &operands, transpose ? distribute<true> : distribute<false>, site);
}

unsigned long long shuffle(unsigned mask, unsigned long long value, int source_lane, Site site) {
  ShuffleOperands operands = {value, 0, source_lane};
  const auto exchange = [](void* const* lanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      auto* target = static_cast<ShuffleOperands*>(lanes[lane]);
      if (!target) continue;
      const auto* source = static_cast<ShuffleOperands*>(lanes[target->source_lane]);
      target->result = source ? source->value : ~0ull;  // An absent lane's value is undefined: give a NaN.
    }
  };
  converge(mask, &operands, exchange, site);
  return operands.result;
}

unsigned ballot(unsigned mask, bool predicate, Site site) {
  unsigned vote = predicate;
  const auto tally = [](void* const* lanes) {
    unsigned votes = 0;
    for (int lane = 0; lane < kLanes; ++lane) votes |= lanes[lane] ? *static_cast<unsigned*>(lanes[lane]) << lane : 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lanes[lane]) *static_cast<unsigned*>(lanes[lane]) = votes;
    }
  };
  converge(mask, &vote, tally, site);
  return vote;
}

}  // namespace emulator
