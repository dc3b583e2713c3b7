// Activations of a 1x1 convolution in NCHW, copied as they lie: a row of pixels per channel.
#pragma once

#include "igemm/params.h"
#include "igemm/tile.cuh"

namespace gpuconv {

// Starts copying kChannels x kPixels elements. The grid's rows are whole planes, so pixels count through all images.
// Pixels beyond a row continue in a further block of kChannels rows. With kDown the rows are ordered for `read_down`.
template <class T, int kThreads, int kChannels, int kPixels, bool kDown>
GPUCONV_DEVICE void copy_planes(char* rows, const PixelGrid& grid, const PatchParams& p, int first_pixel, int group,
                                int first_channel) {
  with_constant<4, 16>(p.copy_bytes, [&](auto bytes) {
    constexpr int kBytes = decltype(bytes)::value, kPieces = kPixels * sizeof(T) / kBytes, kPass = kThreads / kPieces;
    const int byte = threadIdx.x % kPieces * kBytes, first = threadIdx.x / kPieces;
    const auto [image, pixel] = divide(first_pixel + byte / int(sizeof(T)), grid.rows);
    const T* source = element<T>(p.source, image, group * p.channels + first_channel + first, pixel, 0);
    const int remaining = image < grid.images ? p.channels - first_channel : 0;
    const int stride = p.source.c * sizeof(T);  // The planner keeps it within 32 bits.
    char* block = rows + byte / kRowBytes * kChannels * kRowBytes;
#pragma unroll 8
    for (int pass = 0; pass < kChannels / kPass; ++pass, source = step_bytes(source, kPass, stride)) {
      const int channel = first + pass * kPass;
      const int row = kDown && sizeof(T) == 4 ? row_of_float_term(channel) : channel;
      copy_async<kBytes>(block + swizzled(row, byte % kRowBytes), source, channel < remaining ? kBytes : 0);
    }
  });
}

}  // namespace gpuconv
