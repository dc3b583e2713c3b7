// Dilation without a halo to match. With dilation d, every d-th output reads only every d-th source, so a dilated
// convolution is d x d undilated ones on interleaved images. In channels-last, those still have whole sectors.
#pragma once

#include "common/index.cuh"
#include "depthwise/params.h"

namespace gpuconv::depthwise {

// Narrows one axis, as planned for phase 0, to `phase`, and returns the phase of its sources.
GPUCONV_DEVICE int enter_phase(DepthwiseAxis& axis, const DepthwiseLattice& lattice, int phase) {
  const auto [carry, source_phase] = divide(phase * axis.down + lattice.residue, lattice.step);
  axis.origin += carry;
  axis.sources -= source_phase >= lattice.long_sources;
  axis.outputs -= phase >= lattice.long_outputs;
  return source_phase;
}

// Narrows `p` to the phase that the low part of `place` names, and returns the rest of `place`.
template <class Layout, class Params>
GPUCONV_DEVICE int enter_lattice(Params& p, int place) {
  using T = typename Layout::Element;
  if constexpr (!Layout::kChannelsLast) return place;
  const DepthwiseLattice &rows = p.tiling.row_lattice, &columns = p.tiling.column_lattice;
  const auto [upper, column] = divide(place, columns.phases);
  const auto [rest, row] = divide(upper, rows.phases);
  const auto move = [](TensorRef& tensor, int64 elements) { tensor.data = static_cast<T*>(tensor.data) + elements; };
  const int source_row = enter_phase(p.tiling.rows, rows, row);
  const int source_column = enter_phase(p.tiling.columns, columns, column);
  move(p.source.tensor, source_row * rows.source_stride + source_column * columns.source_stride);
  move(p.output.tensor, row * rows.output_stride + column * columns.output_stride);
  if constexpr (kSame<Params, DepthwiseForwardParams>) {
    move(p.epilogue.residual, row * rows.residual_stride + column * columns.residual_stride);
  }
  return rest;
}

}  // namespace gpuconv::depthwise
