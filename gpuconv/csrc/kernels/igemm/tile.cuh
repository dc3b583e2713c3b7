// Tile shapes, and how operands lie in shared memory.
//
// Every operand is a stack of 128-byte rows. A row's eight 16-byte chunks are permuted by XOR with a key, and any eight
// rows that one ldmatrix reads have different keys, so they cover all 32 banks.
#pragma once

#include "common/index.cuh"
#include "ptx/mma.cuh"

namespace gpuconv {

constexpr int kRowBytes = 128, kRowChunks = 8;
template <class T>
constexpr int kPerRow = kRowBytes / sizeof(T);

// A block of kWarpsM x kWarpsN warps, each with kFragmentsM x kFragmentsN fragments of 16x16 sums.
template <int kWarpsM_, int kWarpsN_, int kFragmentsM_, int kFragmentsN_>
struct Tile {
  static constexpr int kWarpsM = kWarpsM_, kWarpsN = kWarpsN_, kFragmentsM = kFragmentsM_, kFragmentsN = kFragmentsN_;
  static constexpr int kWarpM = 16 * kFragmentsM, kWarpN = 16 * kFragmentsN;
  static constexpr int kM = kWarpsM * kWarpM, kN = kWarpsN * kWarpN;
  static constexpr int kThreads = kWarpsM * kWarpsN * kWarpSize;
  using Sums = float[kFragmentsM][2 * kFragmentsN][4];

  static GPUCONV_DEVICE int warp() { return threadIdx.x / kWarpSize; }
  static GPUCONV_DEVICE int warp_m() { return warp() % kWarpsM; }
  static GPUCONV_DEVICE int warp_n() { return warp() / kWarpsM; }
};

// How activations reach shared memory.
enum class Source {
  copied,    // Channels are contiguous: cp.async, into a row per pixel.
  gathered,  // Any strides: element by element through registers, which transposes NCHW into a row per pixel.
  planes,    // A 1x1 filter over contiguous planes: cp.async, into a row per channel.
  boxed,     // Like `copied`, but by TMA, on Hopper.
};

GPUCONV_DEVICE int lane_id() { return threadIdx.x % kWarpSize; }

GPUCONV_DEVICE int swizzle(int chunk, int key) { return ((chunk ^ key) % unsigned(kRowChunks)) * 16; }

// Where byte `byte` of a row lies, for rows whose key is their index.
GPUCONV_DEVICE int swizzled(int row, int byte) { return row * kRowBytes + (byte ^ swizzle(0, row)); }

// A fragment's four registers cover two halves of its 16 rows of A (or columns of B), and two halves of the reduction.
enum class Side { a, b };
template <Side kSide>
GPUCONV_DEVICE int outer_half(int reg) {
  return kSide == Side::a ? reg % 2 : reg / 2;
}
template <Side kSide>
GPUCONV_DEVICE int depth_half(int reg) {
  return kSide == Side::a ? reg / 2 : reg % 2;
}

// Where the reduction runs along a row: the row, of 16, and the chunk that this lane points ldmatrix at.
template <Side kSide>
GPUCONV_DEVICE int fragment_row() {
  return lane_id() % 8 + 8 * outer_half<kSide>(lane_id() / 8);
}
template <Side kSide>
GPUCONV_DEVICE int fragment_chunk(int slice) {
  return 2 * slice + depth_half<kSide>(lane_id() / 8);
}

// The fragment of the 16 rows from `first`, a multiple of 8.
template <Side kSide>
GPUCONV_DEVICE Chunk read_along(const char* rows, int first, int slice) {
  const int offset = fragment_row<kSide>() * kRowBytes + swizzle(fragment_chunk<kSide>(slice), lane_id());
  return load_matrices<false>(rows + first * kRowBytes + offset);
}

// Where the reduction runs down the rows, for 16-bit types: this lane's row of a slice, and its chunk.
template <Side kSide>
GPUCONV_DEVICE int transposed_row() {
  return lane_id() % 8 + 8 * depth_half<kSide>(lane_id() / 8);
}
template <Side kSide>
GPUCONV_DEVICE int transposed_chunk(int first) {
  return first / 8 + outer_half<kSide>(lane_id() / 8);
}

// ldmatrix cannot transpose floats. Plain loads are free of conflicts if term t of a slice is read from this row.
GPUCONV_DEVICE int row_of_float_term(int term) { return (term & ~7) | (term & 3) << 1 | (term >> 2 & 1); }

// The fragment of the 16 columns from `first`. Columns beyond a row continue `block_bytes` further on.
template <Side kSide, class T>
GPUCONV_DEVICE Chunk read_down(const char* rows, int block_bytes, unsigned first, int slice) {
  rows += first / kPerRow<T> * block_bytes + slice * (32 / sizeof(T)) * kRowBytes;
  first %= kPerRow<T>;
  if constexpr (sizeof(T) == 2) {
    return load_matrices<true>(rows + swizzled(transposed_row<kSide>(), 16 * transposed_chunk<kSide>(first)));
  } else {
    Chunk fragment;
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      const int row = row_of_float_term(lane_id() % 4 + 4 * depth_half<kSide>(reg));
      fragment[reg] =
          load_shared<unsigned>(rows + swizzled(row, 4 * (first + lane_id() / 4 + 8 * outer_half<kSide>(reg))));
    }
    return fragment;
  }
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls `function` with a run-time power of two, between kLeast and kMost, as a Constant.
template <int kLeast, int kMost, class Function>
GPUCONV_DEVICE void with_constant(int value, Function function) {
  if constexpr (kLeast < kMost) {
    if (value < kMost) return with_constant<kLeast, kMost / 2>(value, function);
  }
  function(Constant<kMost>());
}

}  // namespace gpuconv
