// A tile's patch: the input pixels that a group of taps reads, staged once as a row of channels per pixel (a slot).
//
// Every tap then reads the same slots at an offset, so a 3x3 filter loads its input about 1.4 times, not 9. A slot's
// key counts slots as if there were no halo: tile pixel m finds key m + constant at every tap, also across the ends of
// rows and images. All division, padding and bounds checking goes into a table with one entry per slot.
#pragma once

#include "igemm/params.h"
#include "igemm/tile.cuh"

namespace gpuconv {

struct Pixel {
  int image, row, column;
  bool valid;
  int tile_row, crossings;  // Its row in the tile, and the images that begin before it in the tile.
};

struct PixelTile {
  int image, row, column;

  static GPUCONV_DEVICE PixelTile at(const PixelGrid& grid, int index) {
    const auto [row_tile, column_tile] = divide(index, grid.column_tiles);
    const auto [image, row] = divide(row_tile * grid.tile_rows, grid.rows);
    return {image, row, column_tile * grid.tile_columns.value};
  }

  GPUCONV_DEVICE Pixel pixel(const PixelGrid& grid, int m) const {
    const auto [i, j] = divide(m, grid.tile_columns);
    const auto [crossings, p] = divide(row + i, grid.rows);
    const bool valid = i < grid.tile_rows && image + crossings < grid.images && column + j < grid.columns;
    return {image + crossings, p, column + j, valid, i, crossings};
  }

  GPUCONV_DEVICE int slot_of(const PatchParams& patch, const Pixel& pixel) const {
    return (pixel.tile_row + pixel.crossings * patch.row_halo) * patch.pitch.value + pixel.column - column;
  }

  GPUCONV_DEVICE int slots(const PixelGrid& grid, const PatchParams& patch) const {
    const int images = divide(row + grid.tile_rows - 1, grid.rows).quotient + 1;
    return (grid.tile_rows + images * patch.row_halo) * patch.pitch.value;
  }
};

// A slot's address in the source. The top byte, which addresses leave free, holds a valid bit and the key.
struct SlotEntry {
  int64 bits;

  static GPUCONV_DEVICE SlotEntry of(const void* address, int key, bool valid) {
    return {int64(1ull * (valid * 8 + key) << 60) | reinterpret_cast<int64>(address)};
  }
  GPUCONV_DEVICE bool valid() const { return int(bits >> 32) < 0; }
  GPUCONV_DEVICE int key_bytes() const { return int(bits >> 56) & 0x70; }
  GPUCONV_DEVICE const char* address() const { return reinterpret_cast<const char*>(bits & ((1ll << 56) - 1)); }
};

// A run of one slot's channels, to be loaded element by element.
struct GatherItem {
  const char* source;
  int stride, channels;  // The channels that exist; the others are zeros.
  int place;             // Of the first chunk in shared memory; negative for no item.
};

// kChunks chunks on their way through registers. Other work may go between `load` and `store`.
template <class T, int kChunks>
struct Gather {
  static constexpr int kElements = kPerChunk<T>, kChannels = kChunks * kElements;
  unsigned values[kChannels];  // A register each: packing two would wait for both loads.
  int place = -1;

  GPUCONV_DEVICE void load(GatherItem item) {
    place = item.place;
#pragma unroll
    for (int i = 0; i < kChannels; ++i, item.source = step_bytes(item.source, 1, item.stride)) {
      values[i] = load_register<sizeof(T)>(item.source, i < item.channels);
    }
  }

  GPUCONV_DEVICE void store() {
    if (place < 0) return;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Chunk words;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned* first = values + (4 * chunk + i) * kElements / 4;
        words[i] = sizeof(T) == 2 ? __byte_perm(first[0], first[1], 0x5410) : first[0];
      }
      store_shared(dynamic_shared() + (place ^ 16 * chunk), words);
    }
    place = -1;
  }
};

// kThreads threads, of which this is `thread`, load `slots` slots of kBlocks rows each.
template <class T, int kThreads, int kBlocks = 1>
struct PatchLoader {
  const PatchParams& p;
  int thread, slots;

  // Fills the table for the group of taps whose first reads (row_origin, column_origin) for output (0, 0).
  GPUCONV_DEVICE void locate(SlotEntry* table, const PixelGrid& grid, const PixelTile& tile, int row_origin,
                             int column_origin) const {
    const int used = tile.slots(grid, p);
#pragma unroll 1
    for (int slot = thread; slot < slots; slot += kThreads) {
      const auto [i, j] = divide(slot, p.pitch);
      const auto [crossings, row] = divide(tile.row + i, p.image_rows);
      const int image = tile.image + crossings, column = tile.column + j;
      const int h = unpad(row * p.row_step + row_origin, p.height, p.padding_mode);
      const int w = unpad(column * p.column_step + column_origin, p.width, p.padding_mode);
      const bool valid = slot < used && image < grid.images && column < grid.columns + p.column_halo &&
                         within(h, p.height) && within(w, p.width);
      const int key = ((i - crossings * p.row_halo) * grid.tile_columns.value + j) & 7;
      const T* pixel = static_cast<const T*>(p.source.data) + (image * p.source.n + h * p.source.h + w * p.source.w);
      store_shared(table + slot, SlotEntry::of(valid ? pixel : p.source.data, key, valid));
    }
  }

  // Starts copying the channels from `channel` of a group. Blocks of a row's worth lie `block_bytes` apart.
  GPUCONV_DEVICE void copy(char* rows, int block_bytes, const SlotEntry* table, int group, int channel) const {
    with_constant<4, 16>(p.copy_bytes, [&](auto bytes) {
      constexpr int kBytes = decltype(bytes)::value, kPieces = kRowBytes / kBytes, kPass = kThreads / kPieces;
      constexpr int kBatch = 4;  // The compiler will not move a table read ahead of a copy by itself.
      const int byte = unsigned(thread) % kPieces * kBytes, first = channel + byte / int(sizeof(T));
      const unsigned offset = (group * p.channels + first) * sizeof(T);
#pragma unroll 1
      for (int slot = unsigned(thread) / kPieces; slot < slots; slot += kBatch * kPass) {
        SlotEntry entries[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          entries[i] = load_shared<SlotEntry>(table + slot + i * kPass, slot + i * kPass < slots);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          char* target = rows + (slot + i * kPass) * kRowBytes + (byte ^ entries[i].key_bytes());
          const char* source = entries[i].address() + offset;
#pragma unroll
          for (int block = 0; block < kBlocks; ++block) {
            const bool real = entries[i].valid() && first + block * kPerRow<T> < p.channels;
            copy_async<kBytes>(target + block * block_bytes, source + block * kRowBytes, real ? kBytes : 0,
                               slot + i * kPass < slots);
          }
        }
      }
    });
  }

  // For any other strides, the patch is cut into items of kChannels channels. Lanes take adjacent items, which are
  // adjacent slots, and so adjacent in an NCHW source.
  GPUCONV_DEVICE int whole_warps() const { return ceil_div<unsigned>(slots, kWarpSize) * kWarpSize; }

  template <int kChannels>
  GPUCONV_DEVICE int items() const {
    return whole_warps() * (kBlocks * kPerRow<T> / kChannels);
  }

  template <int kChannels>
  GPUCONV_DEVICE GatherItem item(int slot, char* rows, int block_bytes, const SlotEntry* table, int group,
                                 int channel) const {
    unsigned first = 0;
#pragma unroll
    for (int part = kChannels; part < kBlocks * kPerRow<T>; part += kChannels) {
      if (slot >= whole_warps()) slot -= whole_warps(), first = part;
    }
    const auto entry = load_shared<SlotEntry>(table + slot, slot < slots);
    const int stride = p.source.c * sizeof(T);  // The planner keeps it within 32 bits.
    const int row = int(rows - dynamic_shared()) + first / kPerRow<T> * block_bytes + slot * kRowBytes;
    channel += first;
    return {step_bytes(entry.address(), group * p.channels + channel, stride), stride,
            entry.valid() ? p.channels - channel : 0,
            slot < slots ? row + (int(first % kPerRow<T> * sizeof(T)) ^ entry.key_bytes()) : -1};
  }

  // Loads the whole patch, with kChunks chunks in flight for each thread.
  template <int kChunks>
  GPUCONV_DEVICE void gather(char* rows, const SlotEntry* table, int group, int channel) const {
    constexpr int kChannels = Gather<T, kChunks>::kChannels;
#pragma unroll 1
    for (int index = thread; index < items<kChannels>(); index += kThreads) {
      Gather<T, kChunks> gather;
      gather.load(item<kChannels>(index, rows, 0, table, group, channel));
      gather.store();
    }
  }
};

}  // namespace gpuconv
