// The filter as a matrix: a row per output channel, and a term of 16 bytes per tap and chunk of channels.
#pragma once

#include "grouped/cells.cuh"

namespace gpuconv {

struct FilterStrip {
  int bundle, first, count;
};

GPUCONV_DEVICE FilterStrip filter_strip(const FilterStrips& strips, int index) {
  const auto [whole, part] = divide(index, strips.per_bundle);
  const int bundle = whole * strips.bundles, first = bundle * strips.bundle_filters + part * strips.width.value;
  const int end = min((bundle + strips.bundles) * strips.bundle_filters, strips.filters);
  return {bundle, first, min(end - first, strips.width.value)};
}

// The output that a row of the matrix computes.
struct RowOutput {
  int channel, row_phase, column_phase;
};

template <bool kPhased>
GPUCONV_DEVICE RowOutput row_output(const FilterMatrix& matrix, int row) {
  if constexpr (!kPhased) return {row, 0, 0};
  const auto [phases, inner] = divide(row, matrix.inner_channels);
  const auto [upper, column_phase] = divide(phases, matrix.column_phases);
  const auto [outer, row_phase] = divide(upper, matrix.row_phases);
  return {outer + inner, row_phase, column_phase};
}

struct FilterTerm {
  int row, column, chunk;
};

GPUCONV_DEVICE FilterTerm filter_term(const FilterMatrix& matrix, int index) {
  const auto [tap, chunk] = divide(index, matrix.chunks);
  const auto [row, column] = divide(tap, matrix.columns.count);
  return {row, column, chunk};
}

// Bytes from the start of a window to the cell that a term multiplies.
GPUCONV_DEVICE int term_offset(const FilterMatrix& matrix, const CellSource& source, int index) {
  const FilterTerm term = filter_term(matrix, index);
  return (matrix.rows.first + term.row * matrix.rows.spacing) * source.row_pitch + term.chunk * source.chunk_pitch +
         column_offset(source, matrix.columns.first + term.column * matrix.columns.spacing);
}

struct FilterEntry {
  int offset;
  bool exists;  // Not so between the groups of a bundle, nor in the filling around the real taps and channels.
};

// Where element `e` of a term of a row lies in the filter tensor.
template <class Layer>
GPUCONV_DEVICE FilterEntry filter_entry(const FilterMatrix& matrix, int row, int index, int e) {
  const RowOutput output = row_output<Layer::kPhased>(matrix, row);
  const FilterTerm term = filter_term(matrix, index);
  const auto [group, filter] = divide(output.channel, matrix.group_filters);
  const int first_channel = divide(group, matrix.bundle_groups).remainder * matrix.group_channels;
  const int c = Layer::kPaired ? e % 4 : term.chunk * Layer::kPerCell + e - first_channel;
  const int r = matrix.rows.start + term.row * matrix.rows.step + output.row_phase;
  const int s =
      matrix.columns.start + term.column * matrix.columns.step + (Layer::kPaired ? e / 4 : output.column_phase);
  return {group * matrix.group_stride + filter * matrix.filter_stride + c * matrix.channel_stride +
              r * matrix.rows.stride + s * matrix.columns.stride,
          index < matrix.terms && within(c, matrix.group_channels) && within(r, matrix.rows.size) &&
              within(s, matrix.columns.size)};
}

// Gathers a block's strips into shared memory, [strip][row][term], from a filter of any strides.
template <class Layer, class T>
GPUCONV_DEVICE void stage_filter(const TiledForwardParams& p, int first_strip) {
  constexpr int kBatch = 4;
  const int items = p.block_strips.value * p.strips.width.value * p.padded_terms.value;
#pragma unroll 1
  for (int first = 0; first < items; first += kBatch * blockDim.x) {
    Pack<unsigned, kPerChunk<T>> values[kBatch];
    int targets[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int item = first + i * blockDim.x + threadIdx.x;
      const auto [line, term] = divide(item, p.padded_terms);
      const auto [local, row] = divide(line, p.strips.width);
      const FilterStrip strip = filter_strip(p.strips, first_strip + local);
      targets[i] = item < items ? line * p.filter_pitch + term * kCellBytes : -1;
#pragma unroll
      for (int e = 0; e < kPerChunk<T>; ++e) {
        const FilterEntry entry = filter_entry<Layer>(p.filter, strip.first + row, term, e);
        values[i][e] = load_global<ElementBits<T>>(static_cast<const T*>(p.filter.data) + entry.offset,
                                                   item < items && row < strip.count && entry.exists);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      store_shared(dynamic_shared() + p.filter_offset + targets[i], pack_cell(values[i]), targets[i] >= 0);
    }
  }
}

}  // namespace gpuconv
