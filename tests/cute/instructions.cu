// Each instruction twice: through our wrapper, and through CuTe's or CUTLASS's. The pairs must compile alike.
#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm80.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "ptx/barrier.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

using namespace gpuconv;
namespace gmma = cute::SM90::GMMA;
using Transactions = cutlass::arch::ClusterTransactionBarrier;

struct Operands {
  float sums[16][4];
  Chunk a, b;
  unsigned long long descriptor;
};

#define KERNEL(name, ...)                                                          \
  extern "C" __global__ void name(Operands* all, const void* global, int offset) { \
    Operands o = all[threadIdx.x];                                                 \
    char* shared = dynamic_shared() + offset;                                      \
    __VA_ARGS__;                                                                   \
    all[threadIdx.x] = o;                                                          \
  }
#define OURS(name, ...) KERNEL(ours_##name, __VA_ARGS__)
#define THEIRS(name, ...) KERNEL(theirs_##name, __VA_ARGS__)

template <class Op>
__device__ void their_mma(Operands& o) {
  float* s = o.sums[0];
  Op::fma(s[0], s[1], s[2], s[3], o.a[0], o.a[1], o.a[2], o.a[3], o.b[0], o.b[1], s[0], s[1], s[2], s[3]);
}
OURS(mma_f16, mma<Half>(o.sums[0], o.a, o.b[0], o.b[1]))
THEIRS(mma_f16, their_mma<cute::SM80_16x8x16_F32F16F16F32_TN>(o))
OURS(mma_bf16, mma<BFloat16>(o.sums[0], o.a, o.b[0], o.b[1]))
THEIRS(mma_bf16, their_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>(o))
OURS(mma_tf32, mma<float>(o.sums[0], o.a, o.b[0], o.b[1]))
THEIRS(mma_tf32, their_mma<cute::SM80_16x8x8_F32TF32TF32F32_TN>(o))

#define WIDE(pointer) (*(cute::uint128_t*)(pointer))
OURS(ldmatrix, o.a = load_matrices<false>(shared))
THEIRS(ldmatrix, cute::SM75_U32x4_LDSM_N::copy(WIDE(shared), o.a[0], o.a[1], o.a[2], o.a[3]))
OURS(ldmatrix_transposed, o.a = load_matrices<true>(shared))
THEIRS(ldmatrix_transposed, cute::SM75_U16x8_LDSM_T::copy(WIDE(shared), o.a[0], o.a[1], o.a[2], o.a[3]))

OURS(cp_async, copy_async<16>(shared, global, o.a[0] ? 16 : 0), commit_copies(), wait_copies<1>())
THEIRS(cp_async, cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<cute::uint128_t>::copy(WIDE(global), WIDE(shared), o.a[0]),
       cute::cp_async_fence(), cute::cp_async_wait<1>())

template <class T, bool kDown, int kColumns>
__device__ void our_wgmma(Operands& o) {
  wgmma_fence();
  wgmma<T, kDown>(reinterpret_cast<float (&)[kColumns][4]>(o.sums), o.a, o.descriptor);
  wgmma_commit();
  wgmma_wait<0>();
}
template <class Op, int... kIndex>
__device__ void their_wgmma(Operands& o, std::integer_sequence<int, kIndex...>) {
  cute::warpgroup_arrive();
  Op::fma(o.a[0], o.a[1], o.a[2], o.a[3], o.descriptor, o.sums[kIndex / 4][kIndex % 4]...);
  cute::warpgroup_commit_batch();
  cute::warpgroup_wait<0>();
}
constexpr auto K = gmma::Major::K, MN = gmma::Major::MN;
#define WGMMA(name, T, down, columns, ...)   \
  OURS(name, our_wgmma<T, down, columns>(o)) \
  THEIRS(name, their_wgmma<gmma::__VA_ARGS__>(o, std::make_integer_sequence<int, 4 * columns>()))
WGMMA(wgmma_f16_128, Half, false, 16, MMA_64x128x16_F32F16F16_RS<K, K>)
WGMMA(wgmma_bf16_64, BFloat16, false, 8, MMA_64x64x16_F32BF16BF16_RS<K, K>)
WGMMA(wgmma_f16_down, Half, true, 8, MMA_64x64x16_F32F16F16_RS<K, MN>)
WGMMA(wgmma_tf32, float, false, 16, MMA_64x128x8_F32TF32TF32_RS_TN<>)

#define OUR_BARRIER ((Barrier*)shared)
#define THEIR_BARRIER ((uint64_t*)shared)
OURS(barrier, initialise(OUR_BARRIER, o.a[0]), fence_async_proxy(), arrive_expecting(OUR_BARRIER, o.a[1]),
     arrive(OUR_BARRIER), arrive_after_copies(OUR_BARRIER), wait(OUR_BARRIER, o.a[2]))
THEIRS(barrier, Transactions::init(THEIR_BARRIER, o.a[0]), cutlass::arch::fence_view_async_shared(),
       Transactions::arrive_and_expect_tx(THEIR_BARRIER, o.a[1]), Transactions::arrive(THEIR_BARRIER),
       cutlass::arch::cpasync_barrier_arrive_noinc(THEIR_BARRIER), Transactions::wait(THEIR_BARRIER, o.a[2]))
OURS(tma, copy_box(shared + 1024, global, OUR_BARRIER, o.a[0], o.a[1], o.a[2], o.a[3], o.b[0]))
THEIRS(tma, cute::SM90_TMA_LOAD_5D::copy(global, THEIR_BARRIER, uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                         shared + 1024, o.a[0], o.a[1], o.a[2], o.a[3], o.b[0]))
