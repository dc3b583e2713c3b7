// The gradient of global pooling: each plane is filled with its share, or with zeros and one gradient.
#pragma once

#include "pool/windows.cuh"
#include "ptx/memory.cuh"

namespace gpuconv::pool {

// The gradients of V adjacent planes. `Index` is void for an average.
template <class T, class Index, int V>
struct PlaneGradients {
  static constexpr bool kAverages = kSame<Index, void>;
  using Chosen = Select<kAverages, unsigned char, Index>;
  Pack<T, V> gradients;
  Pack<Chosen, V> chosen;

  GPUCONV_DEVICE void load(const PoolSpreadParams& p, int n, int c, bool active = true) {
    // Both tensors are small, so 32 bits address them.
    const auto at = [&](const TensorRef& tensor) { return n * unsigned(tensor.n) + c * unsigned(tensor.c); };
    gradients = load_global<Pack<T, V>>(static_cast<const T*>(p.y.data) + at(p.y), active);
    if constexpr (!kAverages) {
      constexpr int kPiece = V < kPerChunk<Chosen> ? V : kPerChunk<Chosen>;
      Pack<Chosen, kPiece> pieces[V / kPiece];
#pragma unroll
      for (int i = 0; i < V / kPiece; ++i) {
        pieces[i] =
            load_global<Pack<Chosen, kPiece>>(static_cast<Chosen*>(p.index.data) + at(p.index) + i * kPiece, active);
      }
      chosen = bit_cast<Pack<Chosen, V>>(pieces);
    }
  }

  // What the cells of one plane get.
  struct Plane {
    float value;
    int chosen;
    GPUCONV_DEVICE float at(int cell) const { return kAverages || cell == chosen ? value : 0.0f; }
  };

  GPUCONV_DEVICE Plane plane(const PoolSpreadParams& p, int i) const {
    if constexpr (kAverages) return {average<T>(widen(gradients[i]), even_weight<T>(p.windows.rows)), 0};
    return {widen(gradients[i]), int(chosen[i])};
  }
};

// NCHW, as one flat run of chunks. A plane is at least a chunk long, so a chunk touches at most two, and the second is
// the one that the next lane's chunk starts in.
template <class T, class Index, int kThreads>
GPUCONV_DEVICE void spread_along_planes(const PoolSpreadParams& p) {
  using Gradients = PlaneGradients<T, Index, 1>;
  constexpr int V = kPerChunk<T>, kTurns = 4;
  const int lane = threadIdx.x % kWarpSize;
  // A warp's chunks are consecutive from turn to turn, so only its very last needs a plane of its own.
  const int start = ((blockIdx.x * kThreads + threadIdx.x - lane) * kTurns + lane) * V;
  Gradients loaded[kTurns + 1];
  int cells[kTurns + 1];
#pragma unroll
  for (int turn = 0; turn <= kTurns; ++turn) {
    const int first = start + turn * kWarpSize * V;
    const auto [plane, cell] = divide(first, p.cells);
    const auto [n, c] = divide(plane, p.channels);
    loaded[turn].load(p, n, c, first < p.count && (turn < kTurns || lane == 0));
    cells[turn] = cell;
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int first = start + turn * kWarpSize * V, rest = p.cells.value - cells[turn];
    const auto own = loaded[turn].plane(p, 0);
    auto next = lane == 0 ? loaded[turn + 1].plane(p, 0) : own;
    next.value = __shfl_sync(kFullWarp, next.value, lane + 1);
    if constexpr (!Gradients::kAverages) next.chosen = __shfl_sync(kFullWarp, next.chosen, lane + 1);
    Pack<float, V> values;
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = i < rest ? own.at(cells[turn] + i) : next.at(i - rest);
    const Pack<T, V> chunk = narrow_all<T>(values);
    T* target = static_cast<T*>(p.x) + first;
    store_global(target, chunk, first + V <= p.count);
    if (first < p.count && first + V > p.count) {
#pragma unroll
      for (int i = 0; i < V - 1; ++i) store_global(target + i, chunk[i], first + i < p.count);
    }
  }
}

// A thread keeps the gradients of V adjacent channels, and writes them to every `sharers`-th cell.
template <class T, class Index, int V, int kThreads>
GPUCONV_DEVICE void spread_along_channels(const PoolSpreadParams& p) {
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= p.count) return;
  const auto [place, vector] = divide(thread, p.vectors);
  const auto [n, first] = divide(place, p.sharers);
  PlaneGradients<T, Index, V> loaded;
  loaded.load(p, n, vector * V);
  decltype(loaded.plane(p, 0)) planes[V];
#pragma unroll
  for (int i = 0; i < V; ++i) planes[i] = loaded.plane(p, i);
  T* image = static_cast<T*>(p.x) + (n * p.channels.value * p.cells.value + vector * V * p.channel_stride);
#pragma unroll 1
  for (int cell = first; cell < p.cells.value; cell += p.sharers.value) {
    Pack<float, V> values;
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = planes[i].at(cell);
    store_global(image + cell * p.cell_stride, narrow_all<T>(values));
  }
}

template <class T, class Index, int kThreads>
GPUCONV_DEVICE void spread_by(const PoolSpreadParams& p) {
  if (p.vector == 0) return spread_along_planes<T, Index, kThreads>(p);
  if (p.vector == 1) return spread_along_channels<T, Index, 1, kThreads>(p);
  spread_along_channels<T, Index, kPerChunk<T>, kThreads>(p);
}

template <class T, int kThreads>
__device__ void spread(const PoolSpreadParams& p) {
  if (p.windows.op == PoolOp::avg) return spread_by<T, void, kThreads>(p);
  if (p.windows.index_kind == PoolIndex::window) return spread_by<T, unsigned char, kThreads>(p);
  spread_by<T, int64, kThreads>(p);
}

}  // namespace gpuconv::pool
