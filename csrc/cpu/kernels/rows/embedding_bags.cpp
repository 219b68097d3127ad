// Sums of a table's rows, and their gradient. Both wait on memory, so rows are fetched well ahead.

#include "cpu/embedding.h"
#include "cpu/kernels/isa/elements.h"
#include "cpu/kernels/isa/partition.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

constexpr int64_t kRowsAhead = 12;
constexpr int kVectors = 8;  // in registers at once

INTEL_EXT_INLINE Span bag_at(const Bags& b, int64_t bag) {
  return {b.offsets[bag],
          (bag + 1 < b.count ? b.offsets[bag + 1] : b.index_count) - b.offsets[bag]};
}

INTEL_EXT_INLINE void prefetch_row(const Bags& b, int64_t row) {
  const char* start = element(b.table, row, 0);
  const int64_t bytes = min(1024, b.features * size_of(b.table.dtype));
  for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(start + at);
}

template <Dtype kDtype, int kCount>
INTEL_EXT_INLINE void sum_bag(const Bags& b, int64_t bag, int64_t column, int64_t count) {
  const auto [first, rows] = bag_at(b, bag);
  Vec sums[kCount] = {};
  for (int64_t i = first; i < first + rows; ++i) {
    if (column == 0 && i + kRowsAhead < b.index_count) prefetch_row(b, b.indices[i + kRowsAhead]);
    const char* row = element(b.table.data, kDtype, b.indices[i] * b.table.stride + column);
    INTEL_EXT_UNROLL
    for (int v = 0; v < kCount; ++v)
      sums[v] += load(element(row, kDtype, v * kLanes), kDtype, count);
  }
  const float factor = b.mean && rows > 1 ? 1.f / rows : 1;
  char* out = element(b.pooled.data, kDtype, bag * b.pooled.stride + column);
  INTEL_EXT_UNROLL
  for (int v = 0; v < kCount; ++v)
    store(element(out, kDtype, v * kLanes), sums[v] * factor, kDtype, count);
}

template <Dtype kDtype>
void sum_some(const Bags b, int64_t first, int64_t end) {
  for (int64_t bag = first; bag < end; ++bag) {
    int64_t j = 0;
    for (; j + kVectors * kLanes <= b.features; j += kVectors * kLanes)
      sum_bag<kDtype, kVectors>(b, bag, j, kLanes);
    for (; j + 2 * kLanes <= b.features; j += 2 * kLanes) sum_bag<kDtype, 2>(b, bag, j, kLanes);
    for (; j < b.features; j += kLanes) sum_bag<kDtype, 1>(b, bag, j, b.features - j);
  }
}

// Each of `shares`, a power of two, takes the rows that leave its own remainder. The table is fp32.
void spread_share(const Bags b, float factor, int64_t share, int64_t shares) {
  constexpr Dtype kDtype = Dtype::f32;
  const auto is_ours = [&](int64_t i) { return (b.indices[i] & (shares - 1)) == share; };
  for (int64_t bag = 0; bag < b.count; ++bag) {
    const auto [first, rows] = bag_at(b, bag);
    const float weight = b.mean && rows > 1 ? factor / rows : factor;
    for (int64_t i = first; i < first + rows; ++i) {
      if (const int64_t later = i + kRowsAhead * shares; later < b.index_count && is_ours(later)) {
        prefetch_row(b, b.indices[later]);
      }
      if (!is_ours(i)) continue;
      for (int64_t j = 0; j < b.features; j += kLanes) {
        const int64_t count = b.features - j;
        char* to = element(b.table.data, kDtype, b.indices[i] * b.table.stride + j);
        const Vec step = weight * load(element(b.pooled, bag, j), b.pooled.dtype, count);
        store(to, load(to, kDtype, count) + step, kDtype, count);
      }
    }
  }
}

int workers_of(const Bags* bags, int64_t tables, const Threads& threads) {
  double cycles = 0;
  for (const Bags* b = bags; b < bags + tables; ++b) {
    cycles += double(b->index_count + b->count) * (20 + b->features / 2);
  }
  return workers_for(threads, cycles);
}

}  // namespace

void sum_bags(const Bags* bags, int64_t tables, const Threads& threads) {
  const int workers = workers_of(bags, tables, threads);
  const int64_t shares = ceil_div(8 * workers, tables);
  parallel(threads, workers, tables * shares, [&](Tasks& tasks) {
    for (int64_t task; (task = tasks.next()) >= 0;) {
      const Bags& b = bags[task / shares];
      const int64_t share = task % shares;
      with_dtype(b.table.dtype, [&](auto dtype) {
        sum_some<decltype(dtype)::kDtype>(b, b.count * share / shares,
                                          b.count * (share + 1) / shares);
      });
    }
  });
}

void spread_bags(const Bags* bags, int64_t tables, float factor, const Threads& threads) {
  const int workers = workers_of(bags, tables, threads);
  int64_t shares = 1;
  while (shares * tables < workers) shares *= 2;
  parallel(threads, workers, tables * shares, [&](Tasks& tasks) {
    for (int64_t task; (task = tasks.next()) >= 0;) {
      spread_share(bags[task / shares], factor, task % shares, shares);
    }
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
