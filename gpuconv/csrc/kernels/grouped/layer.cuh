// Narrow groups, in every pass. Other layers differ from this one in a few members.
#pragma once

#include "grouped/forward.cuh"
#include "grouped/wgrad.cuh"

namespace gpuconv {

template <class T>
struct GroupedLayer {
  static constexpr int kPerCell = kPerChunk<T>;
  static constexpr bool kPaired = false;  // A cell holds four channels of two columns.
  static constexpr bool kPhased = false;  // A pixel has an output per stride phase.
  static constexpr bool kPools = false;

  static GPUCONV_DEVICE void load(const CellRegion<T>& region) { load_cells(region); }

  static GPUCONV_DEVICE void store(const TiledForwardParams& p, const ForwardTask& task, float* staged,
                                   const TaskSums& sums) {
    p.channels_last ? store_task<T, true>(p, task, staged, sums) : store_task<T, false>(p, task, staged, sums);
  }
};

}  // namespace gpuconv
