// What the parts of the emulator's runtime share. One block runs at a time, on one host thread.
#pragma once

#include <cstdint>
#include <string>

#include "emulator.h"

namespace emulator {

constexpr int kLanes = 32, kMaxThreads = 1024, kMaxWarps = kMaxThreads / kLanes;

struct Range {
  char* begin;
  size_t size;
  bool holds(const void* pointer, size_t bytes = 1) const {
    const size_t offset = uintptr_t(pointer) - uintptr_t(begin);
    return offset < size && bytes <= size - offset;
  }
};

// Buffer and Launch are mirrored in backends/emulator/runtime.py.
struct Buffer {
  const char* name;
  Range range;
  uint8_t* written;  // A flag per byte. Null for an input, which must not be written.
};

struct Launch {
  void (*entry)(const char* arguments);
  const char* arguments;
  Dim grid, block;
  int shared_bytes, shared_limit, counting, buffer_count;
  const Buffer* buffers;
  int64_t block_count;
  const int64_t* blocks;  // Null runs blocks 0 to block_count - 1.
};

#pragma GCC visibility push(hidden)

// scheduler.cpp
extern const Launch* launch;
extern int current_thread, thread_count;
extern Range stacks;
inline int current_warp() { return current_thread / kLanes; }
// Ends the launch with a message.
[[noreturn]] [[gnu::format(printf, 2, 3)]] void fail(Site site, const char* format, ...);
std::string describe(Site site);
void find_kernel_library();
// Waits for the lanes in `mask`. The last to arrive runs `action` on every lane's `operands`, null for absent lanes.
void converge(unsigned mask, void* operands, void (*action)(void* const* operands), Site site);

// memory.cpp
extern Range library_image, static_shared;
void check_alignment(const void* address, int size, Site site);
void check_global(const void* address, int size, bool write, Site site);

// shared.cpp
void begin_shared_block();
// The offset of an address in the block's shared memory, or -1.
int shared_offset(const void* address);
void check_shared(const void* address, int size, bool write, Site site);
void order_block();
void order_warp();

// counters.cpp
enum class Access { global_load, global_store, shared_load, shared_store, ldmatrix, copy_load, copy_store };
// A size of 0 stands for a lane that takes part in the instruction but moves nothing.
void count(Access access, const void* address, int size, Site site);
void flush_requests(int warp);
void end_counted_block();
std::string take_counters();

#pragma GCC visibility pop

}  // namespace emulator
