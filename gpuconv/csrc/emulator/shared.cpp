// Shared memory, with a record of who last wrote and read each byte, and the asynchronous copies into it.
//
// A logical clock ticks at every synchronisation. `seen[a][b]` is the time before which warp b's accesses are ordered
// before whatever warp a does next. Two accesses to a byte race if one writes and nothing orders them.
#include <algorithm>
#include <cstring>
#include <deque>

#include "runtime.h"

namespace emulator {
namespace {

constexpr int kDynamicBytes = 227 * 1024, kStaticBytes = 48 * 1024;
constexpr int kCellBytes = 16, kCells = (kDynamicBytes + kStaticBytes) / kCellBytes;
constexpr uint8_t kNobody = 0, kSeveral = 255;  // Otherwise a lane + 1.

using Time = uint64_t;

struct Cell {
  uint16_t written, in_flight;  // A bit per byte.
  unsigned reading_warps;
  Time last_write;
  Time write_time[kCellBytes];
  uint16_t writer[kCellBytes];
};

struct Reads {
  Time time;
  uint16_t bytes;
  uint8_t lanes[kCellBytes];  // Since the warp last synchronised.
};

struct Copy {
  int offset, size;
  char* target;
  char data[16];
  int group;
};

struct CopyQueue {
  std::deque<Copy> copies;
  int committed;
};

// The margins tell an overrun of shared memory from a stray global access.
alignas(1024) char arena[3 * kDynamicBytes];
char* const dynamic = arena + kDynamicBytes;
Cell cells[kCells];
Reads reads[kMaxWarps][kCells];
CopyQueue queues[kMaxThreads];
Time now, last_barrier, seen[kMaxWarps][kMaxWarps];

uint16_t byte_mask(int first, int size) { return ((1u << size) - 1) << first; }

void check_against_writes(const Cell& cell, int first, int size, int offset, const char* verb, Site site) {
  if (cell.in_flight & byte_mask(first, size)) {
    fail(site, "%s of shared byte %d while an asynchronous copy to it is in flight: missing wait", verb, offset);
  }
  if (cell.last_write < last_barrier) return;
  for (int i = first; i < first + size; ++i) {
    const int writer = cell.writer[i];
    if (cell.written >> i & 1 && writer != current_thread &&
        cell.write_time[i] >= seen[current_warp()][writer / kLanes]) {
      fail(site, "race: %s of shared byte %d, which thread %d wrote with no barrier between", verb, offset, writer);
    }
  }
}

void check_against_reads(int index, int first, int size, int offset, Site site) {
  const int warp = current_warp();
  for (unsigned rest = cells[index].reading_warps; rest; rest &= rest - 1) {
    const int other = __builtin_ctz(rest);
    const Reads& record = reads[other][index];
    if (record.time < seen[warp][other] || !(record.bytes & byte_mask(first, size))) continue;
    const auto is_other_lane = [](uint8_t lane) { return lane != kNobody && lane != lane_index() + 1; };
    if (other != warp || std::any_of(record.lanes + first, record.lanes + first + size, is_other_lane)) {
      fail(site, "race: shared byte %d is overwritten while warp %d may still read it: missing barrier", offset, other);
    }
  }
}

void record_read(int index, int first, int size) {
  const int warp = current_warp();
  const uint8_t me = lane_index() + 1;
  Reads& record = reads[warp][index];
  if (record.time < last_barrier) record.bytes = 0;
  if (record.time < seen[warp][warp]) memset(record.lanes, kNobody, kCellBytes);
  record.time = now;
  record.bytes |= byte_mask(first, size);
  const auto mark = [me](uint8_t& lane) { lane = lane == kNobody || lane == me ? me : kSeveral; };
  // A constant length lets the common case compile to vector instructions.
  size == kCellBytes ? std::for_each_n(record.lanes, kCellBytes, mark)
                     : std::for_each_n(record.lanes + first, size, mark);
  cells[index].reading_warps |= 1u << warp;
}

void record_write(Cell& cell, int first, int size) {
  cell.written |= byte_mask(first, size);
  cell.last_write = now;
  std::fill_n(cell.write_time + first, size, now);
  std::fill_n(cell.writer + first, size, current_thread);
}

void reset_cells(int first_byte, int bytes) {
  for (int i = first_byte / kCellBytes; i * kCellBytes < first_byte + bytes; ++i) {
    cells[i].written = cells[i].in_flight = cells[i].reading_warps = 0;
  }
}

}  // namespace

char* dynamic_shared() { return dynamic; }

int shared_offset(const void* address) {
  const char* byte = static_cast<const char*>(address);
  if (Range{arena, sizeof(arena)}.holds(address)) return std::clamp<int>(byte - dynamic, 0, kDynamicBytes - 1);
  return static_shared.begin && static_shared.holds(address) ? kDynamicBytes + (byte - static_shared.begin) : -1;
}

void begin_shared_block() {
  reset_cells(0, launch->shared_bytes);
  reset_cells(kDynamicBytes, static_shared.size);
  for (int t = 0; t < thread_count; ++t) queues[t].copies.clear();
  order_block();
}

void order_block() {
  last_barrier = ++now;
  for (int w = 0; w * kLanes < thread_count; ++w) std::fill_n(seen[w], kMaxWarps, now);
}

void order_warp() { seen[current_warp()][current_warp()] = ++now; }

void check_shared(const void* address, int size, bool write, Site site) {
  if (!Range{dynamic, size_t(launch->shared_bytes)}.holds(address, size)) {
    if (static_shared.size && !static_shared.begin) find_kernel_library();
    if (!static_shared.holds(address, size)) {
      fail(site, "out-of-bounds %s of %d bytes at shared byte %ld of %d", write ? "write" : "read", size,
           static_cast<const char*>(address) - dynamic, launch->shared_bytes);
    }
  }
  for (int offset = shared_offset(address), end = offset + size; offset < end;) {
    const int index = offset / kCellBytes, first = offset % kCellBytes;
    const int bytes = std::min(end - offset, kCellBytes - first);
    Cell& cell = cells[index];
    check_against_writes(cell, first, bytes, offset, write ? "write" : "read", site);
    if (write) {
      check_against_reads(index, first, bytes, offset, site);
      record_write(cell, first, bytes);
    } else {
      if (~cell.written & byte_mask(first, bytes)) fail(site, "read of unwritten shared memory at byte %d", offset);
      record_read(index, first, bytes);
    }
    offset += bytes;
  }
}

// The hardware may write at any time between the issue and the wait. So the issue is checked as a write, and the bytes
// are off limits until the wait, where they land.
void copy_async(void* target, const void* source, int size, int source_bytes, Site site) {
  if (source_bytes < 0 || source_bytes > size) fail(site, "a copy of %d bytes asks for %d", size, source_bytes);
  check_alignment(target, size, site);
  check_alignment(source, size, site);
  if (source_bytes) check_global(source, source_bytes, false, site);
  check_shared(target, size, true, site);
  CopyQueue& queue = queues[current_thread];
  Copy& copy =
      queue.copies.emplace_back(Copy{shared_offset(target), size, static_cast<char*>(target), {}, queue.committed});
  memcpy(copy.data, source, source_bytes);
  cells[copy.offset / kCellBytes].in_flight |= byte_mask(copy.offset % kCellBytes, size);
  if (launch->counting) {
    count(Access::copy_load, source, source_bytes, site);
    count(Access::copy_store, target, size, site);
  }
}

void commit_copies() { ++queues[current_thread].committed; }

void wait_copies(int pending) {
  auto& [copies, committed] = queues[current_thread];
  for (; !copies.empty() && copies.front().group < committed - pending; copies.pop_front()) {
    const Copy& copy = copies.front();
    Cell& cell = cells[copy.offset / kCellBytes];
    memcpy(copy.target, copy.data, copy.size);
    cell.in_flight &= ~byte_mask(copy.offset % kCellBytes, copy.size);
    record_write(cell, copy.offset % kCellBytes, copy.size);
  }
}

}  // namespace emulator
