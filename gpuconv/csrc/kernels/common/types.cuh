// The element types and small compile-time tools. Kernels include no CUDA or C++ library header, so that nvcc, NVRTC
// and the host compiler all read the same text.
#pragma once

#define GPUCONV_DEVICE __device__ __forceinline__

namespace gpuconv {

using int64 = long long;

constexpr int kWarpSize = 32;
constexpr unsigned kFullWarp = 0xffffffffu;

struct Half {
  unsigned short bits;
};

struct BFloat16 {
  unsigned short bits;
};

// Values that move in one access of at most 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
  GPUCONV_DEVICE T& operator[](int i) { return at[i]; }
  GPUCONV_DEVICE const T& operator[](int i) const { return at[i]; }
};

// The widest access, and how many elements it holds.
using Chunk = Pack<unsigned, 4>;
template <class T>
constexpr int kPerChunk = 16 / sizeof(T);

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using Select = typename Choice<kFirst, A, B>::Type;

template <class To, class From>
GPUCONV_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace gpuconv
