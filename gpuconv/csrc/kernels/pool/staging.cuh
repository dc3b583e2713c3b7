// Moves tiles between global and shared memory in 16-byte chunks, whatever the width of their rows.
//
// A tile keeps its misalignment in shared memory. Whole planes, and bands of whole rows, are then one flat span.
#pragma once

#include "pool/cells.cuh"

namespace gpuconv::pool {

struct Box {
  int outer;
  Range layers, rows, columns, depth;
};

// This block's share of the work.
GPUCONV_DEVICE Box block_tile(const PoolTiling& tiling) {
  int rest = blockIdx.x;
  const auto next = [&](const PoolCut& cut) {
    const auto [quotient, tile] = divide(rest, cut.tiles);
    rest = quotient;
    return Range{tile * cut.size, min(tile * cut.size + cut.size, cut.total)};
  };
  const Range depth = next(tiling.depth), columns = next(tiling.columns), rows = next(tiling.rows);
  const Range layers = next(tiling.layers);
  return {rest, layers, rows, columns, depth};
}

// The inputs to stage for these windows. An axis that is not cut is staged whole, which keeps the tile flat.
GPUCONV_DEVICE Range staged_inputs(const PoolAxis& axis, Range windows, Range cover) {
  return windows.size() == axis.outputs ? Range{0, axis.inputs} : cover.clipped(axis.inputs);
}

struct Item {
  int layer, row, column, depth;
};

// Calls work(item) on this thread's items, which count from the tile's corner; `vector` elements are one step in depth.
// Items past the tile's layers or depth are left out.
template <int kThreads, class Work>
GPUCONV_DEVICE void for_each_item(const PoolItems& items, const Box& tile, int vector, Work work) {
#pragma unroll 1
  for (int item = threadIdx.x; item < items.count; item += kThreads) {
    const auto [pixel, depth] = divide(item, items.depth);
    const auto [line, column] = divide(pixel, items.columns);
    const auto [layer, row] = divide(line, items.rows);
    if (layer < tile.layers.size() && depth * vector < tile.depth.size()) work(Item{layer, row, column, depth});
  }
}

// An item's plane in a shared array that starts at `offset` with the region's corner.
template <class Layout>
GPUCONV_DEVICE Cells<true> shared_cells(const Layout& layout, int offset, Region region, Item item, int depth_pitch) {
  const unsigned rows = layout.row_pitch, columns = layout.column_pitch;
  const unsigned corner = offset + item.layer * layout.layer_pitch + item.depth * depth_pitch;
  return {dynamic_shared(), corner - region.rows.first * rows - region.columns.first * columns, rows, columns};
}

// A region of a tile's planes, of elements E.
template <class E, int kThreads>
class Staged {
 public:
  GPUCONV_DEVICE Staged(const PoolStage& stage, const Box& tile, Region region)
      : stage_(stage), region_(region), layers_(tile.layers.size()) {
    global_ = static_cast<char*>(stage.data) + tile.outer * stage.outer_stride +
              tile.layers.first * stage.layer_stride + within_layer(region.rows.first, region.columns.first) +
              int64(tile.depth.first) * sizeof(E);
    shared_ = stage.offset + misalignment(global_);
    span_bytes_ = tile.depth.size() * sizeof(E);
    if (stage.joined > 0) span_bytes_ += (region.columns.size() - 1) * stage.column_pitch;
    if (stage.joined > 1) span_bytes_ += (region.rows.size() - 1) * stage.row_pitch;
    if (stage.joined > 2) span_bytes_ += (layers_ - 1) * stage.layer_pitch;
  }

  GPUCONV_DEVICE Cells<true> cells(Item item, int vector = 1) const {
    return shared_cells(stage_, shared_, region_, item, vector * sizeof(E));
  }

  // Starts copying the chunks that cover each span; see `wait_for_tiles`.
  GPUCONV_DEVICE void load() const {
    if (stage_.joined == 3) {
      const Span span = {global_, shared_};
      const int first = -misalignment(global_), last = first + (span_bytes_ - first - 1) / 16 * 16;
      if (threadIdx.x == 0) load_chunk(span, first);
      if (threadIdx.x == kWarpSize && last > first) load_chunk(span, last);
#pragma unroll 2
      for (int at = line_start(); at < last; at += 16 * kThreads) {
        if (at > first) copy_async<16>(span.shared(at), global_ + at);
      }
    } else {
      for_each_chunk([&](const Span& span, int at) {
        if (at < span_bytes_) load_chunk(span, at);
      });
    }
  }

  // Whole chunks, then the elements at either end of each span.
  GPUCONV_DEVICE void store() const {
    if (stage_.joined == 3) {
#pragma unroll 2
      for (int at = line_start(); at <= span_bytes_ - 16; at += 16 * kThreads) move<Chunk>({global_, shared_}, at, at >= 0);
    } else {
      for_each_chunk([&](const Span& span, int at) { move<Chunk>(span, at, at >= 0 && at <= span_bytes_ - 16); });
    }
    if (stage_.aligned) return;
    constexpr int kEnd = kPerChunk<E>;
#pragma unroll 1
    for (int i = threadIdx.x; i < stage_.spans * 2 * kEnd; i += kThreads) {
      Span span;
      if (!find_span(i / (2 * kEnd), span)) continue;
      const int head = min(-misalignment(span.global) & 15, span_bytes_), tail = head + (span_bytes_ - head) / 16 * 16;
      const bool in_head = i / kEnd % 2 == 0;
      const int at = (in_head ? 0 : tail) + i % kEnd * sizeof(E);
      move<E>(span, at, at < (in_head ? head : span_bytes_));
    }
  }

 private:
  struct Span {
    char* global;
    int offset;
    GPUCONV_DEVICE char* shared(int at) const { return dynamic_shared() + (offset + at); }
  };

  static GPUCONV_DEVICE int misalignment(const char* address, int unit = 16) {
    return reinterpret_cast<int64>(address) & (unit - 1);
  }

  // This thread's first chunk of a flat tile, counted so that each warp's request is whole 128-byte lines.
  GPUCONV_DEVICE int line_start() const { return 16 * int(threadIdx.x) - misalignment(global_, 128); }

  GPUCONV_DEVICE int64 within_layer(unsigned row, unsigned column) const {
    return 1ull * row * stage_.row_stride + 1ull * column * stage_.column_stride;
  }

  // False for a span that this tile, at the tensor's edge, lacks.
  GPUCONV_DEVICE bool find_span(int number, Span& span) const {
    int layer = number;
    span = {global_, shared_};
    if (stage_.joined < 2) {
      const auto [line, column] = divide(number, stage_.row_spans);
      const Division rows = divide(line, stage_.layer_rows);
      if (column >= region_.columns.size() || rows.remainder >= region_.rows.size()) return false;
      span.global += within_layer(rows.remainder, column);
      span.offset += rows.remainder * stage_.row_pitch + column * stage_.column_pitch;
      layer = rows.quotient;
    }
    span.global += unsigned(layer) * stage_.layer_stride;
    span.offset += layer * stage_.layer_pitch;
    return layer < layers_;
  }

  // Calls visit(span, at) with `at` on each 16-byte boundary from the last one up to the span's start.
  template <class Visit>
  GPUCONV_DEVICE void for_each_chunk(Visit visit) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < stage_.spans * stage_.span_chunks.value; i += kThreads) {
      const auto [number, chunk] = divide(i, stage_.span_chunks);
      Span span;
      if (find_span(number, span)) visit(span, 16 * chunk - misalignment(span.global));
    }
  }

  // A chunk may begin before its span, but nothing may be read from before the tensor.
  GPUCONV_DEVICE void load_chunk(const Span& span, int at) const {
    if (stage_.aligned) return copy_async<16>(span.shared(at), span.global + at);
    const int bytes = min(span_bytes_ - at, 16);
    if (span.global + at >= stage_.data) return copy_async<16>(span.shared(at), span.global + at, bytes);
#pragma unroll 1
    for (int i = 0; i < at + bytes; i += sizeof(E)) store_shared(span.shared(i), load_global<E>(span.global + i));
  }

  template <class Unit>
  GPUCONV_DEVICE void move(const Span& span, int at, bool active) const {
    store_global(span.global + at, load_shared<Unit>(span.shared(at), active), active);
  }

  const PoolStage& stage_;
  Region region_;
  int layers_, shared_, span_bytes_;
  char* global_;
};

GPUCONV_DEVICE void wait_for_tiles() {
  commit_copies();
  wait_copies<0>();
  __syncthreads();  // Every thread's copies have landed.
}

}  // namespace gpuconv::pool
