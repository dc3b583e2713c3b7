// The gradient of global pooling: each plane is filled with its share, or with zeros and one gradient.
#pragma once

#include "pool/cells.cuh"

namespace gpuconv::pool {

// What the cells of one plane get.
template <class T, bool kMaximum>
struct PlaneGradient {
  float value;
  int chosen;

  GPUCONV_DEVICE void load(const PoolSpreadParams& p, int n, int c, bool active = true) {
    // Both tensors are small, so 32 bits address them.
    const auto at = [&](const TensorRef& tensor) { return n * unsigned(tensor.n) + c * unsigned(tensor.c); };
    value = widen(load_global<T>(static_cast<const T*>(p.y.data) + at(p.y), active));
    if constexpr (!kMaximum) {
      value = average<T>(value, even_weight<T>(p.windows.rows));
    } else if (p.windows.index_kind == PoolIndex::window) {
      chosen = load_global<unsigned char>(static_cast<const unsigned char*>(p.index.data) + at(p.index), active);
    } else {
      chosen = load_global<int64>(static_cast<const int64*>(p.index.data) + at(p.index), active);
    }
  }

  GPUCONV_DEVICE float at(int cell) const { return !kMaximum || cell == chosen ? value : 0.0f; }
};

// NCHW, as one flat run of chunks. A plane is at least a chunk long, so a chunk touches at most two.
template <class T, bool kMaximum, int kThreads>
GPUCONV_DEVICE void spread_along_planes(const PoolSpreadParams& p) {
  constexpr int V = kPerChunk<T>, kTurns = 4;
  const auto first_element = [](int turn) -> int {
    return ((blockIdx.x * kTurns + turn) * kThreads + threadIdx.x) * V;
  };
  PlaneGradient<T, kMaximum> planes[kTurns][2];
  int cells[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int first = first_element(turn);
    const auto [plane, cell] = divide(first, p.cells);
    const auto [n, c] = divide(plane, p.channels);
    const bool wraps = c + 1 == p.channels.value;
    const int rest = p.cells.value - cell;
    planes[turn][0].load(p, n, c, first < p.count);
    planes[turn][1].load(p, n + wraps, wraps ? 0 : c + 1, rest < V && first + rest < p.count);
    cells[turn] = cell;
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int first = first_element(turn), rest = p.cells.value - cells[turn];
    Pack<float, V> values;
#pragma unroll
    for (int i = 0; i < V; ++i)
      values[i] = i < rest ? planes[turn][0].at(cells[turn] + i) : planes[turn][1].at(i - rest);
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
template <class T, int V, bool kMaximum, int kThreads>
GPUCONV_DEVICE void spread_along_channels(const PoolSpreadParams& p) {
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= p.count) return;
  const auto [place, vector] = divide(thread, p.vectors);
  const auto [n, first] = divide(place, p.sharers);
  PlaneGradient<T, kMaximum> planes[V];
#pragma unroll
  for (int i = 0; i < V; ++i) planes[i].load(p, n, vector * V + i);
  T* image = static_cast<T*>(p.x) + (n * p.channels.value * p.cells.value + vector * V * p.channel_stride);
#pragma unroll 2
  for (int cell = first; cell < p.cells.value; cell += p.sharers.value) {
    Pack<float, V> values;
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = planes[i].at(cell);
    store_global(image + cell * p.cell_stride, narrow_all<T>(values));
  }
}

template <class T, bool kMaximum, int kThreads>
GPUCONV_DEVICE void spread_op(const PoolSpreadParams& p) {
  if (p.vector == 0) return spread_along_planes<T, kMaximum, kThreads>(p);
  if (p.vector == 1) return spread_along_channels<T, 1, kMaximum, kThreads>(p);
  spread_along_channels<T, kPerChunk<T>, kMaximum, kThreads>(p);
}

template <class T, int kThreads>
__device__ void spread(const PoolSpreadParams& p) {
  p.windows.op == PoolOp::avg ? spread_op<T, false, kThreads>(p) : spread_op<T, true, kThreads>(p);
}

}  // namespace gpuconv::pool
