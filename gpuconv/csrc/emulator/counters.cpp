// Counts 32-byte sectors and shared-memory wavefronts per access site.
//
// Lanes run one after another, so a warp's request is rebuilt afterwards: the n-th access of each lane at one site,
// since the warp last converged. That is exact unless lanes skip different turns of a loop; the accessors' `active`
// argument keeps such lanes in step.
#include <algorithm>
#include <array>
#include <map>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "runtime.h"

namespace emulator {
namespace {

constexpr int kSectorBytes = 32, kBanks = 32, kBankBytes = 4;
constexpr const char* kAccessNames[] = {"global_load", "global_store", "shared_load", "shared_store",
                                        "ldmatrix",    "copy_load",    "copy_store"};

using Key = std::tuple<Access, const char*, int>;
using Sectors = std::unordered_map<uintptr_t, uint32_t>;  // A bit per byte that is used.

struct LaneAccess {
  uintptr_t address;
  int size;
};
using Request = std::array<LaneAccess, kLanes>;

struct Pending {
  std::vector<Request> requests;
  size_t turns[kLanes];
};

// `units` are sectors or wavefronts. `ideal` is the wavefronts there would be with no bank conflict.
struct Totals {
  int64_t requests, bytes, units, ideal, widest;
};

std::map<Key, Pending> pending[kMaxWarps];
std::map<Key, Totals> totals;
Sectors block_sectors[2];  // Loaded, stored.
Totals block_totals[2], products;

bool is_global(Access access) {
  return access == Access::global_load || access == Access::global_store || access == Access::copy_load;
}

void touch(Sectors& sectors, LaneAccess access) {
  for (uintptr_t byte = access.address; byte < access.address + access.size; ++byte) {
    sectors[byte / kSectorBytes] |= 1u << byte % kSectorBytes;
  }
}

void add_sectors(const Sectors& sectors, Totals& total) {
  total.units += sectors.size();
  for (const auto& [sector, used] : sectors) total.bytes += __builtin_popcount(used);
}

// The hardware serves a request 128 bytes at a time: all lanes at once, or by halves, or by quarters.
void add_wavefronts(const Request& request, int size, Totals& total) {
  const int phase_lanes = kBanks * kBankBytes / std::clamp(size, kBankBytes, 16);
  for (int first = 0; first < kLanes; first += phase_lanes) {
    std::vector<uintptr_t> words;
    for (int lane = first; lane < std::min(first + phase_lanes, kLanes); ++lane) {
      const auto [address, bytes] = request[lane];
      total.bytes += bytes;
      for (int byte = 0; byte < bytes; byte += kBankBytes) words.push_back((address + byte) / kBankBytes);
    }
    if (words.empty()) continue;
    std::sort(words.begin(), words.end());
    words.erase(std::unique(words.begin(), words.end()), words.end());
    int depth[kBanks] = {};
    for (const uintptr_t word : words) ++depth[word % kBanks];
    total.units += *std::max_element(depth, depth + kBanks);
    ++total.ideal;
  }
}

void add_request(Access access, const Request& request, Totals& total) {
  int size = 0;
  for (const LaneAccess& lane : request) size = std::max(size, lane.size);
  if (size == 0) return;
  ++total.requests;
  total.widest = std::max<int64_t>(total.widest, size);
  if (!is_global(access)) return add_wavefronts(request, size, total);
  Sectors sectors;
  for (const LaneAccess& lane : request) touch(sectors, lane);
  add_sectors(sectors, total);
  for (const auto& [sector, used] : sectors) block_sectors[access == Access::global_store][sector] |= used;
}

std::string row(const char* access, const std::string& site, const Totals& total) {
  std::string text = std::string(access) + "\t" + site;
  for (const int64_t value : {total.requests, total.bytes, total.units, total.ideal, total.widest}) {
    text += "\t" + std::to_string(value);
  }
  return text + "\n";
}

}  // namespace

void count(Access access, const void* address, int size, Site site) {
  Pending& log = pending[current_warp()][{access, site.file, site.line}];
  const size_t turn = log.turns[lane_index()]++;
  if (turn == log.requests.size()) log.requests.emplace_back();
  log.requests[turn][lane_index()] = {uintptr_t(address), size};
}

void count_product(int multiply_adds) {
  ++products.requests;
  products.bytes += multiply_adds;
}

void flush_requests(int warp) {
  if (pending[warp].empty()) return;
  for (const auto& [key, log] : pending[warp]) {
    for (const Request& request : log.requests) add_request(std::get<Access>(key), request, totals[key]);
  }
  pending[warp].clear();
}

void end_counted_block() {
  if (!launch->counting) return;
  for (int side = 0; side < 2; ++side) {
    add_sectors(block_sectors[side], block_totals[side]);
    block_sectors[side].clear();
  }
}

std::string take_counters() {
  std::string text = row("block_load", "", block_totals[0]) + row("block_store", "", block_totals[1]);
  if (products.requests) text += row("mma", "", products);
  products = {};
  for (const auto& [key, total] : totals) {
    const auto [access, file, line] = key;
    if (total.requests) text += row(kAccessNames[int(access)], describe({file, line}), total);
  }
  totals.clear();
  for (auto& warp : pending) warp.clear();
  for (int side = 0; side < 2; ++side) block_sectors[side].clear(), block_totals[side] = {};
  return text;
}

}  // namespace emulator
