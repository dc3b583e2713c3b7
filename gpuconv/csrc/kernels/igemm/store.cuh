// The epilogue of fprop and dgrad. Each warp turns its sums through a private piece of shared memory, so that lanes
// store whole vectors along whichever of pixels and channels is contiguous.
//
// The residual, the activation and the store are separate passes over the piece. That keeps the activations' code to
// one rolled loop, and lets the other two keep several accesses in flight.
#pragma once

#include "common/epilogue.cuh"
#include "igemm/schedule.cuh"

namespace gpuconv {

// kPixels x kChannels float sums, as lines along the contiguous one of the two.
template <int kPixels, int kChannels>
struct Piece {
  // These paddings spread the sums that a warp writes at once over all banks.
  static constexpr int kChannelPitch = kChannels + 8, kPixelPitch = kPixels + 4;
  static constexpr int kFloats = kPixels * kChannels + (2 * kPixels > kChannels ? 8 * kPixels : 4 * kChannels);
  static_assert(kPixels * kChannels % (4 * 8 * kWarpSize) == 0, "every lane takes whole batches of vectors");
  static constexpr int kBytes = 4 * kFloats + 8 * (kPixels + kChannels);
  static constexpr int64 kOutside = -(1ll << 61);  // Negative even when added to the other offset.

  float* values;
  int64 *pixel_offsets, *channel_offsets;
  bool pixels_inner;

  GPUCONV_DEVICE Piece(char* memory, bool pixels_inner)
      : values(reinterpret_cast<float*>(memory)),
        pixel_offsets(reinterpret_cast<int64*>(values + kFloats)),
        channel_offsets(pixel_offsets + kPixels),
        pixels_inner(pixels_inner) {}

  GPUCONV_DEVICE int lines() const { return pixels_inner ? kChannels : kPixels; }
  GPUCONV_DEVICE int length() const { return pixels_inner ? kPixels : kChannels; }

  // A line's second 32 floats swap their 16-byte halves, so that lanes reading 32 bytes each do not collide.
  static GPUCONV_DEVICE int skew(int i) { return i ^ (i >> 3 & 4); }
  GPUCONV_DEVICE float* at(int line, int i) const {
    return values + line * (pixels_inner ? kPixelPitch : kChannelPitch) + skew(i);
  }

  // One 16x8 fragment of sums.
  template <bool kPixelsInner>
  GPUCONV_DEVICE void put(const float (&sums)[4], const float (&bias)[2], int first_pixel, int first_channel) const {
    const int pixel = lane_id() / 4, channel = lane_id() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Pack<float, 2> pair = {sums[2 * half] + bias[0], sums[2 * half + 1] + bias[1]};
      const int base = first_pixel + 8 * half;
      if constexpr (kPixelsInner) {
        float* target = values + (first_channel + channel) * kPixelPitch + base + (pixel ^ (base >> 3 & 4));
        store_shared(target, pair[0]);
        store_shared(target + kPixelPitch, pair[1]);
      } else {
        store_shared(values + (base + pixel) * kChannelPitch + first_channel + (channel ^ (first_channel >> 3 & 4)),
                     pair);
      }
    }
  }

  template <int N>
  GPUCONV_DEVICE Pack<float, N> read(int line, int i) const {
    constexpr int kPart = N < 4 ? N : 4;
    Pack<Pack<float, kPart>, N / kPart> parts;
#pragma unroll
    for (int part = 0; part < N / kPart; ++part)
      parts[part] = load_shared<Pack<float, kPart>>(at(line, i + part * kPart));
    return bit_cast<Pack<float, N>>(parts);
  }

  template <int N>
  GPUCONV_DEVICE void write(int line, int i, const Pack<float, N>& vector) const {
    constexpr int kPart = N < 4 ? N : 4;
    const auto parts = bit_cast<Pack<Pack<float, kPart>, N / kPart>>(vector);
#pragma unroll
    for (int part = 0; part < N / kPart; ++part) store_shared(at(line, i + part * kPart), parts[part]);
  }

  // Shares the piece's vectors of N among the lanes. For kBatch vectors at a time, calls load(line, i, offset) on all,
  // and then use(line, i, offset, loaded).
  template <int N, int kBatch, class Load, class Use>
  GPUCONV_DEVICE void for_each_vector(Load load, Use use) const {
    constexpr int kPixelLanes = kPixels / N < kWarpSize ? kPixels / N : kWarpSize;
    constexpr int kChannelLanes = kChannels / N < kWarpSize ? kChannels / N : kWarpSize;
    const int first_line = pixels_inner ? lane_id() / kPixelLanes : lane_id() / kChannelLanes;
    const int first = N * (pixels_inner ? lane_id() % kPixelLanes : lane_id() % kChannelLanes);
    const int line_step = pixels_inner ? kWarpSize / kPixelLanes : kWarpSize / kChannelLanes;
    const int64* inner = pixels_inner ? pixel_offsets : channel_offsets;
    const int64* outer = pixels_inner ? channel_offsets : pixel_offsets;
#pragma unroll 1
    for (int i = first; i < length(); i += kWarpSize * N) {
      const int64 inner_offset = load_shared<int64>(inner + i);
#pragma unroll 1
      for (int line = first_line; line < lines(); line += kBatch * line_step) {
        int64 offsets[kBatch];
        decltype(load(0, 0, 0)) loaded[kBatch];
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          offsets[b] = inner_offset + load_shared<int64>(outer + line + b * line_step);
          loaded[b] = load(line + b * line_step, i, offsets[b]);
        }
#pragma unroll
        for (int b = 0; b < kBatch; ++b) use(line + b * line_step, i, offsets[b], loaded[b]);
      }
    }
  }

  template <class T>
  GPUCONV_DEVICE void add_residual(const T* residual, int vector) const {
    with_constant<1, kPerChunk<T>>(vector, [&](auto width) {
      constexpr int N = decltype(width)::value;
      for_each_vector<N, 4>(
          [&](int, int, int64 offset) { return load_global<Pack<T, N>>(residual + offset, offset >= 0); },
          [&](int line, int i, int64, const Pack<T, N>& terms) {
            Pack<float, N> sums = read<N>(line, i);
#pragma unroll
            for (int e = 0; e < N; ++e) sums[e] += widen(terms[e]);
            write(line, i, sums);
          });
    });
  }

  GPUCONV_DEVICE void activate_all(const Epilogue& epilogue) const {
    for_each_vector<8, 1>([&](int line, int i, int64) { return read<8>(line, i); },
                          [&](int line, int i, int64, Pack<float, 8> sums) {
                            activate(sums, epilogue);
                            write(line, i, sums);
                          });
  }

  template <class T>
  GPUCONV_DEVICE void store(T* output, int vector) const {
    with_constant<1, kPerChunk<T>>(vector, [&](auto width) {
      constexpr int N = decltype(width)::value;
      for_each_vector<N, 4>([&](int line, int i, int64) { return read<N>(line, i); },
                            [&](int, int, int64 offset, const Pack<float, N>& sums) {
                              store_global(output + offset, narrow_all<T>(sums), offset >= 0);
                            });
    });
  }

  // The piece is whole pairs of tile rows, each `columns` long, a power of two.
  template <class T>
  GPUCONV_DEVICE void store_pooled(T* output, int columns) const {
    constexpr unsigned kWindows = kPixels / 4;
#pragma unroll 2
    for (unsigned index = lane_id(); index < kWindows * kChannels; index += kWarpSize) {
      const int window = pixels_inner ? index % kWindows : index / kChannels;
      const int channel = pixels_inner ? index / kWindows : index % kChannels;
      const int corner = 4 * window - (2 * window & (columns - 1));
      const auto cell = [&](int pixel) {
        return load_shared<float>(pixels_inner ? at(channel, pixel) : at(pixel, channel));
      };
      const float best = max_or_nan(max_or_nan(cell(corner), cell(corner + 1)),
                                    max_or_nan(cell(corner + columns), cell(corner + columns + 1)));
      const int64 offset = load_shared<int64>(pixel_offsets + corner) + load_shared<int64>(channel_offsets + channel);
      store_global(output + offset, narrow<T>(best), offset >= 0);
    }
  }
};

// Writes a warp's sums, which begin at `first_pixel` of the tile and `first_filter` of the group, kChannels at a time.
template <class T, int kChannels, int kFragments, int kColumns>
GPUCONV_DEVICE void store_sums(const float (&sums)[kFragments][kColumns][4], char* memory, const IgemmConvParams& p,
                               const ConvWork& work, int first_pixel, int first_filter) {
  using Staged = Piece<16 * kFragments, kChannels>;
  constexpr int kPieceColumns = kChannels / 8, kPieces = kColumns / kPieceColumns;
  const OutputParams& out = p.output;
  const Staged piece(memory, out.pixels_inner);
  for (int m = lane_id(); m < 16 * kFragments; m += kWarpSize) {
    const Pixel pixel = work.tile.pixel(p.grid, first_pixel + m);
    const int h = (pixel.row * p.rows.phases.value + work.rows.phase) >> out.pool;
    const int w = (pixel.column * p.columns.phases.value + work.columns.phase) >> out.pool;
    const int64 offset = pixel.image * out.target.n + h * out.target.h + w * out.target.w;
    store_shared(piece.pixel_offsets + m,
                 pixel.valid && h < out.height && w < out.width ? offset : int64(Staged::kOutside));
  }
#pragma unroll 1
  for (int index = 0; index < kPieces && first_filter < p.filter.filters; ++index, first_filter += kChannels) {
    const int first_channel = work.group * p.filter.filters + first_filter, channels = p.filter.filters - first_filter;
    for (int c = lane_id(); c < kChannels; c += kWarpSize) {
      store_shared(piece.channel_offsets + c,
                   c < channels ? (first_channel + c) * out.target.c : int64(Staged::kOutside));
    }
    float bias[kPieceColumns][2];
#pragma unroll
    for (int j = 0; j < 2 * kPieceColumns; ++j) {
      const int c = j / 2 * 8 + lane_id() % 4 * 2 + j % 2;
      bias[j / 2][j % 2] = load_bias<T>(out.epilogue, first_channel + c, c < channels);
    }
    with_constant<1, 2>(1 + piece.pixels_inner, [&](auto layout) {
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        if (column / kPieceColumns != index) continue;  // Registers take only constant indices.
#pragma unroll
        for (int i = 0; i < kFragments; ++i) {
          const int j = column % kPieceColumns;
          piece.template put<decltype(layout)::value == 2>(sums[i][column], bias[j], 16 * i, 8 * j);
        }
      }
    });
    __syncwarp();  // After each pass, since the next one may share the piece among the lanes differently.
    if (out.epilogue.residual.data) piece.add_residual(static_cast<const T*>(out.epilogue.residual.data), out.vector);
    __syncwarp();
    if (out.epilogue.activation != Activation::none) piece.activate_all(out.epilogue);
    __syncwarp();
    if (out.pool) {
      piece.store_pooled(static_cast<T*>(out.target.data), p.grid.tile_columns.value);
    } else if (kSame<T, float> || out.split_stride) {
      piece.store(static_cast<float*>(out.target.data) + work.split * out.split_stride, out.vector);
    } else {
      piece.store(static_cast<T*>(out.target.data), out.vector);
    }
    __syncwarp();
  }
}

}  // namespace gpuconv
