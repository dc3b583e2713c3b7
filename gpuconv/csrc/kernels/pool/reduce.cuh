// Global pooling, and other windows large enough for many threads to share one.
//
// Each thread reduces its cells in order, then threads combine their candidates in a fixed tree. Where there are too
// few windows to fill the card, or a float32 sum would drift, blocks split a window and `finish` combines them.
#pragma once

#include "pool/staging.cuh"

namespace gpuconv::pool {

// A sum, or a maximum and its index in the window. Unlike reducers, candidates combine in any order.
struct alignas(8) Candidate {
  float value;
  int position;
};

template <bool kSums>
GPUCONV_DEVICE Candidate no_candidate() {
  return {kSums ? 0.0f : __uint_as_float(kMinusInfinity), 0};
}

template <class State>
GPUCONV_DEVICE Candidate combined(Candidate a, Candidate b) {
  if constexpr (State::kSums) return {a.value + b.value, 0};
  if constexpr (!State::kLocates) return {maximum(a.value, b.value), 0};
  const bool a_first = a.position < b.position;
  const Candidate earlier = a_first ? a : b, later = a_first ? b : a;
  return beats(later.value, earlier.value) ? later : earlier;
}

// Combines each aligned group of `lanes` threads, a power of two within a warp.
template <class State>
GPUCONV_DEVICE Candidate combine_lanes(Candidate own, int lanes) {
#pragma unroll 1
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    const float value = __shfl_xor_sync(kFullWarp, own.value, distance);
    own = combined<State>(own, {value, State::kLocates ? __shfl_xor_sync(kFullWarp, own.position, distance) : 0});
  }
  return own;
}

// One window of every channel of an image.
struct Window {
  int n, row, column;
  Range rows, columns;

  GPUCONV_DEVICE Window(const PoolResults& p, int number) {
    const auto [line, q] = divide(number, p.columns);
    const Division image = divide(line, p.rows);
    n = image.quotient, row = image.remainder, column = q;
    rows = covered(p.windows.rows, {row, row + 1});
    columns = covered(p.windows.columns, {column, column + 1});
  }

  template <class T, class State>
  GPUCONV_DEVICE void write(const PoolResults& p, int c, Candidate result, bool active) const {
    const PoolWindows& windows = p.windows;
    if constexpr (State::kSums) {
      result.value =
          average<T>(result.value, weight_of<T>(windows.rows, rows) * weight_of<T>(windows.columns, columns));
    }
    store_global(element<T>(p.y, n, c, row, column), narrow<T>(result.value), active);
    if constexpr (State::kLocates) {
      // No cell beats the -inf that threads start from; the first real one is then the answer.
      const int first = max(-rows.first, 0) * windows.columns.span + max(-columns.first, 0);
      const int position = __float_as_uint(result.value) == kMinusInfinity ? first : result.position;
      if (windows.index_kind == PoolIndex::window) {
        store_global<unsigned char>(element<unsigned char>(p.index, n, c, row, column), position, active);
      } else {
        const int64 index = plane_index(windows, position, rows.first, columns.first);
        store_global(element<int64>(p.index, n, c, row, column), index, active);
      }
    }
  }
};

// Writes the result, or with a split window this block's part of it.
template <class T, class State>
GPUCONV_DEVICE void deliver(const PoolResults& p, const Window& window, int number, int c, int split, Candidate result,
                            bool active) {
  if (p.splits.value == 1) return window.write<T, State>(p, c, result, active);
  const int64 output = int64(number) * p.channels.value + c;
  store_global(static_cast<Candidate*>(p.partials) + output * p.splits.value + split, result, active);
}

// Whole contiguous planes, staged so that neither their size nor their alignment matters. 2^lane_shift threads own one.
template <class T, int kThreads>
struct PlaneReduction {
  static constexpr int kBatch = 8;

  template <template <class, int> class Reducer>
  static GPUCONV_DEVICE void run(const PoolPlanesParams& p) {
    using State = Reducer<T, 1>;
    const Box tile = block_tile(p.tiling);
    const Staged<T, kThreads> x(p.x, tile, {tile.rows, tile.columns});
    x.load();
    const int lanes = 1 << p.lane_shift, lane = threadIdx.x & (lanes - 1), layer = threadIdx.x >> p.lane_shift;
    const bool real = layer < tile.layers.size();
    const Cells<true> cells = x.cells({layer, 0, 0, 0});
    const Window window(p.results, tile.outer);
    wait_for_tiles();
    const unsigned plane = cells.row(0);
    const auto cell = [&](int i) { return State::of(cells.load<Pack<T, 1>>(plane + i * sizeof(T)), i); };
    const int end = real ? tile.columns.end : 0;
    State state = State::empty();
    int i = tile.columns.first + lane;
#pragma unroll 1
    for (; i + (kBatch - 1) * lanes < end; i += kBatch * lanes) {
      State batch = cell(i);
#pragma unroll
      for (int j = 1; j < kBatch; ++j) batch.merge(cell(i + j * lanes));
      state.merge(batch);
    }
#pragma unroll 1
    for (; i < end; i += lanes) state.merge(cell(i));
    Candidate result = combine_lanes<State>({state.value(0), state.position(0)}, min(lanes, kWarpSize));
    if (lanes > kWarpSize) {
      Candidate* warps = reinterpret_cast<Candidate*>(dynamic_shared() + p.exchange) + threadIdx.x / kWarpSize;
      store_shared(warps, result, threadIdx.x % kWarpSize == 0);
      __syncthreads();  // Every warp's candidate is written.
      if (lane > 0) return;
      for (int j = 1; j < lanes / kWarpSize; ++j) result = combined<State>(result, load_shared<Candidate>(warps + j));
    }
    const int split = divide(blockIdx.x, p.results.splits).remainder;
    deliver<T, State>(p.results, window, tile.outer, tile.layers.first + layer, split, result, real && lane == 0);
  }
};

// A window of any strides, straight from global memory. A block is `lanes` vectors of channels by `slices` of the
// cells.
template <class T, int V, int kThreads>
struct ChannelReduction {
  static constexpr int kBatch = 8;
  static constexpr int kPitch = kThreads + 2;  // of the candidates of one element of the vectors; avoids bank conflicts

  // Every `slices`-th cell from `first`. Positions count this thread's turns, which fit 16 bits.
  // A flat window is a whole plane, with each row running on from the last.
  template <class State, bool kFlat>
  static GPUCONV_DEVICE State reduce_slice(const PoolChannelsParams& p, const Window& window, int c, int first,
                                           int end) {
    const PoolWindows& windows = p.results.windows;
    const Range rows = window.rows.clipped(windows.rows.inputs),
                columns = window.columns.clipped(windows.columns.inputs);
    const T* plane = element<T>(p.x, window.n, c, 0, 0);
    State state = State::empty();
#pragma unroll 1
    for (int turn = 0; first + turn * p.slices < end; turn += kBatch) {
      Pack<T, V> cells[kBatch];
      bool real[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int cell = first + (turn + i) * p.slices;
        const auto [r, s] = divide(cell, windows.index_width);
        const int h = window.rows.first + r, w = window.columns.first + s;
        real[i] = cell < end && (kFlat || (rows.holds(h) && columns.holds(w)));
        const T* source =
            kFlat ? step_bytes(plane, cell, p.flat_stride) : plane + (h * unsigned(p.x.h) + w * unsigned(p.x.w));
        cells[i] = load_global<Pack<T, V>>(source, real[i]);
      }
      State batch = State::empty();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (State::kSums || real[i]) batch.merge(State::of(cells[i], i));
      }
      state.merge(batch.moved(turn));
    }
    return state;
  }

  template <template <class, int> class Reducer>
  static GPUCONV_DEVICE void run(const PoolChannelsParams& p) {
    using State = Reducer<T, V>;
    const auto [part, group] = divide(blockIdx.x, p.groups);
    const auto [number, split] = divide(part, p.results.splits);
    const auto [slice, lane] = divide(threadIdx.x, p.lanes);
    const Window window(p.results, number);
    const int first_channel = group * p.lanes.value * V;
    const int channels = min(p.lanes.value * V, p.results.channels.value - first_channel);
    const int cells = p.results.windows.rows.span * p.results.windows.columns.span;
    const bool real = slice < p.slices && lane * V < channels;
    const int first = split * p.split_cells + slice, end = real ? min((split + 1) * p.split_cells, cells) : 0;
    const int channel = first_channel + lane * V;
    const State state = p.flat_stride ? reduce_slice<State, true>(p, window, channel, first, end)
                                      : reduce_slice<State, false>(p, window, channel, first, end);
    Candidate* candidates = reinterpret_cast<Candidate*>(dynamic_shared());
#pragma unroll
    for (int i = 0; i < V; ++i) {
      store_shared(candidates + i * kPitch + threadIdx.x,
                   Candidate{state.value(i), first + state.position(i) * p.slices});
    }
    __syncthreads();  // Every slice's candidates are written.
    const int sharers = 1 << p.lane_shift, sharer = threadIdx.x & (sharers - 1);
#pragma unroll 1
    for (int done = 0; done < channels; done += kThreads >> p.lane_shift) {
      const int c = done + (threadIdx.x >> p.lane_shift);
      Candidate result = no_candidate<State::kSums>();
#pragma unroll 2
      for (int i = sharer; i < (c < channels ? p.slices : 0); i += sharers) {
        result =
            combined<State>(result, load_shared<Candidate>(candidates + c % V * kPitch + i * p.lanes.value + c / V));
      }
      result = combine_lanes<State>(result, sharers);
      deliver<T, State>(p.results, window, number, first_channel + c, split, result, c < channels && sharer == 0);
    }
  }
};

// A warp combines the parts of one output. It sums in double, since there may be any number of them.
template <class T, int kThreads>
struct Finish {
  template <template <class, int> class Reducer>
  static GPUCONV_DEVICE void run(const PoolFinishParams& p) {
    using State = Reducer<T, 1>;
    const int output = blockIdx.x * (kThreads / kWarpSize) + threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    if (output >= p.outputs) return;
    const Candidate* parts = static_cast<Candidate*>(p.results.partials) + int64(output) * p.results.splits.value;
    Candidate result = no_candidate<State::kSums>();
    double sum = 0;
#pragma unroll 4
    for (int split = lane; split < p.results.splits.value; split += kWarpSize) {
      const Candidate part = load_global<Candidate>(parts + split);
      sum += part.value;
      result = State::kSums ? Candidate{float(sum), 0} : combined<State>(result, part);
    }
    const auto [number, c] = divide(output, p.results.channels);
    Window(p.results, number).write<T, State>(p.results, c, combine_lanes<State>(result, kWarpSize), lane == 0);
  }
};

template <class Kernel, class Params>
__device__ void reduce(const Params& p) {
  const PoolWindows& windows = p.results.windows;
  if (windows.op == PoolOp::avg) return Kernel::template run<Sum>(p);
  if (windows.index_kind == PoolIndex::none) return Kernel::template run<Maximum>(p);
  Kernel::template run<LocatedMaximum>(p);
}

}  // namespace gpuconv::pool
