// wgmma and setmaxnreg. A warp's 16 rows depend on no other warp's, so each warp has its own queue of products. They
// are computed at their wait, and own their registers and shared memory until then.
#include <algorithm>
#include <deque>

#include "arithmetic.h"
#include "fragments.h"
#include "runtime.h"

namespace emulator {

int products_in_flight;

namespace {

constexpr int kMostColumns = 256, kRegisterFile = 65536;

struct Product {
  Format format;
  int columns;
  bool down, accumulate;
  unsigned long long b;
  int group;
  float* sums[kLanes];
  const unsigned* a[kLanes];

  int element_bytes() const { return format == Format::tf32 ? 4 : 2; }
  const char* b_element(int k, int n) const { return dynamic_shared() + b_address(b, down, element_bytes(), k, n); }

  // Calls visit(k, n) on the first element of each of B's 16-byte chunks.
  template <class Visit>
  void for_each_chunk(Visit visit) const {
    const int per_chunk = 16 / element_bytes();
    for (int k = 0; k < 2 * per_chunk; k += down ? 1 : per_chunk) {
      for (int n = 0; n < columns; n += down ? per_chunk : 1) visit(k, n);
    }
  }
};

struct WarpState {
  std::deque<Product> products;
  int committed, registers;
  bool fenced;
};

WarpState states[kMaxWarps];

struct Operands {
  Format format;
  int columns;
  bool down, accumulate;
  unsigned long long b;
  float* sums;
  const unsigned* a;
  Site site;
};

template <Format kFormat>
void compute(const Product& product) {
  constexpr int kPacked = kPerRegister<kFormat>, kDepth = 8 * kPacked;
  count_product(16 * product.columns * kDepth);
  static float a[16][kDepth], b[kDepth][kMostColumns], result[16][kMostColumns];
  product.for_each_chunk([&](int k, int n) {
    const char* chunk = product.b_element(k, n);
    for (int i = 0; i < 4 * kPacked; ++i) {
      (product.down ? b[k][n + i] : b[k + i][n]) = decode<kFormat>(reinterpret_cast<const unsigned*>(chunk), i);
    }
    end_async_read(chunk);
  });
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int value = 0; value < 4 * kPacked; ++value) {
      const auto [m, k] = a_position<kPacked>(lane, value);
      a[m][k] = decode<kFormat>(product.a[lane], value);
    }
  }
  for (int m = 0; m < 16; ++m) {
    for (int n = 0; n < product.columns; ++n) {
      float sum = 0;
      for (int k = 0; k < kDepth; ++k) sum += a[m][k] * b[k][n];
      result[m][n] = sum;
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int value = 0; value < product.columns / 2; ++value) {
      const auto [m, n] = wide_sum_position(lane, value);
      float& sum = product.sums[lane][value];
      sum = accumulate(product.accumulate ? sum : 0, result[m][n]);
    }
  }
}

void issue(void* const* lanes) {
  WarpState& state = states[current_warp()];
  const Operands& mine = *static_cast<Operands*>(lanes[lane_index()]);
  if (!state.fenced) fail(mine.site, "wgmma starts a group without wgmma.fence: missing fence");
  if (mine.b >> 62 != 1 || mine.b >> 49 & 7)
    fail(mine.site, "only the 128-byte swizzle with no base offset is modelled");
  Product product = {mine.format, mine.columns, mine.down, mine.accumulate, mine.b, state.committed};
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto* operands = static_cast<Operands*>(lanes[lane]);
    if (!operands || operands->b != mine.b)
      fail(mine.site, "lane %d is absent from wgmma, or has another descriptor", lane);
    product.sums[lane] = operands->sums;
    product.a[lane] = operands->a;
  }
  product.for_each_chunk([&](int k, int n) { start_async_read(product.b_element(k, n), mine.site); });
  state.products.push_back(product);
  ++products_in_flight;
}

void complete(void* const* lanes) {
  const int pending = *static_cast<int*>(lanes[lane_index()]);
  WarpState& state = states[current_warp()];
  for (; !state.products.empty() && state.products.front().group < state.committed - pending;
       state.products.pop_front()) {
    const Product& product = state.products.front();
    static constexpr void (*kModels[])(const Product&) = {compute<Format::f16>, compute<Format::bf16>,
                                                          compute<Format::tf32>};
    kModels[int(product.format)](product);
    --products_in_flight;
  }
}

}  // namespace

void begin_wgmma_block() {
  products_in_flight = 0;
  for (int w = 0; w * kLanes < thread_count; ++w) {
    states[w].products.clear();
    states[w].fenced = false;
    states[w].registers = 0;
  }
}

void check_registers(const void* address, size_t size, bool write, Site site) {
  const auto overlaps = [&](const void* begin, size_t bytes) {
    return uintptr_t(address) < uintptr_t(begin) + bytes && uintptr_t(begin) < uintptr_t(address) + size;
  };
  for (const Product& product : states[current_warp()].products) {
    if (overlaps(product.sums[lane_index()], 2 * product.columns))
      fail(site, "an accumulator is touched while its wgmma is in flight");
    if (write && overlaps(product.a[lane_index()], 16))
      fail(site, "a fragment of A is overwritten while its wgmma is in flight");
  }
}

void wgmma_fence(Site site) {
  converge(~0u, &site, [](void* const*) { states[current_warp()].fenced = true; }, site);
}

void wgmma(Format format, int columns, bool down, float* sums, const unsigned* a, unsigned long long b, bool accumulate,
           Site site) {
  Operands operands = {format, columns, down, accumulate, b, sums, a, site};
  converge(~0u, &operands, issue, site);
}

// Stricter than hardware, which needs a new fence only if registers were written since the last.
void wgmma_commit(Site site) {
  const auto commit = [](void* const*) {
    ++states[current_warp()].committed;
    states[current_warp()].fenced = false;
  };
  converge(~0u, &site, commit, site);
}

void wgmma_wait(int pending, Site site) { converge(~0u, &pending, complete, site); }

// On hardware, a warpgroup that asks for more registers than the others will ever give up waits for ever.
void set_registers(int count, Site site) {
  if (count < 24 || count > 256 || count % 8) fail(site, "setmaxnreg cannot set %d registers", count);
  states[current_warp()].registers = count;
  int total = 0;
  for (int w = 0; w * kLanes < thread_count; ++w) total += states[w].registers * kLanes;
  if (total > kRegisterFile / thread_count / 8 * 8 * thread_count) {
    fail(site, "deadlock: setmaxnreg asks for more registers than the block was launched with");
  }
}

}  // namespace emulator
