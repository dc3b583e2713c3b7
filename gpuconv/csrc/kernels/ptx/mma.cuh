// Warp-wide tensor-core instructions. With row = lane / 4 and pair = lane % 4, a lane holds:
//   16-bit  a[i]: A[row + 8 (i % 2)][2 pair + 8 (i / 2) + {0, 1}]    b[i]: B[2 pair + 8 i + {0, 1}][row]
//   TF32    a[i]: A[row + 8 (i % 2)][pair + 4 (i / 2)]               b[i]: B[pair + 4 i][row]
//   both    sum[i]: C[row + 8 (i / 2)][2 pair + i % 2]
#pragma once

#include "ptx/memory.cuh"

namespace gpuconv {

// Four 8x8 matrices of 16-bit values. Lane l points at the 16 bytes of row l % 8 of matrix l / 8, and receives
// [l / 4][2 (l % 4) + {0, 1}] of each matrix, or of its transpose.
template <bool kTranspose>
GPUCONV_DEVICE Chunk load_matrices(const void* row) {
  Chunk m;
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
  return m;
}

#define GPUCONV_MMA(shape, type)                                                      \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// sum (16x8) += A B, over 16 terms for Half and BFloat16, and over 8 TF32 terms for float.
template <class T>
GPUCONV_DEVICE void mma(float (&sum)[4], const Chunk& a, unsigned b0, unsigned b1) {
  if constexpr (kSame<T, Half>) {
    GPUCONV_MMA("m16n8k16", "f16");
  } else if constexpr (kSame<T, BFloat16>) {
    GPUCONV_MMA("m16n8k16", "bf16");
  } else {
    GPUCONV_MMA("m16n8k8", "tf32");
  }
}

#undef GPUCONV_MMA

}  // namespace gpuconv
