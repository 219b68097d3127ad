// Cutting work into pieces, and handing the pieces to threads.
#pragma once

#include <cstdint>

#include "cpu/runtime.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t clamp(int64_t x, int64_t low, int64_t high) { return max(low, min(x, high)); }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The smallest piece that covers `total` in as few pieces as `limit` does: no thin last piece.
constexpr int64_t even_piece(int64_t total, int64_t limit) {
  return ceil_div(total, ceil_div(total, limit));
}

struct Span {
  int64_t first;
  int64_t count;
};

// `total` cut into as few pieces of at most `limit` as can be, which differ by at most one. As the
// rows of tiles, that leaves no last tile so thin that it waits on FMA latency.
struct Pieces {
  Pieces() = default;
  Pieces(int64_t total, int64_t limit)
      : count(ceil_div(total, limit)), least(total / count), longer(total % count) {}
  Span operator[](int64_t i) const { return {i * least + min(i, longer), least + (i < longer)}; }

  int64_t count = 0;
  int64_t least = 0;
  int64_t longer = 0;  // how many have one more
};

// Lays arrays out in this thread's scratch memory. `place(take)` is called twice, to measure and to
// assign, and calls `take(pointer, bytes)` for each array.
template <class Place>
void carve_scratch(const Place& place) {
  constexpr int64_t kGap = kSanitized ? 4 * kCacheLine : 0;
  int64_t total = 0;
  place([&](auto&, int64_t bytes) { total += round_up(bytes, kCacheLine) + kGap; });
  char* next = scratch(total);
  place([&]<class T>(T*& pointer, int64_t bytes) {
    pointer = reinterpret_cast<T*>(next);
    next += round_up(bytes, kCacheLine) + kGap;
    if constexpr (kSanitized) poison(reinterpret_cast<const char*>(pointer) + bytes, next);
  });
}

// Runs `work(Tasks&)` on each worker.
template <class Work>
void parallel(const Threads& threads, int workers, int64_t count, const Work& work) {
  run_tasks(
      threads, workers, count,
      [](const void* context, Tasks& tasks) { (*static_cast<const Work*>(context))(tasks); },
      &work);
}

// Gives each task to `run` of a thread's own `make_worker()`, until one returns false. Returns
// whether none did.
template <class Make>
bool parallel_while(const Threads& threads, int workers, int64_t count, const Make& make_worker) {
  bool stands = true;
  parallel(threads, workers, count, [&](Tasks& tasks) {
    auto worker = make_worker();
    for (int64_t task; __atomic_load_n(&stands, __ATOMIC_RELAXED) && (task = tasks.next()) >= 0;) {
      if (!worker.run(task)) __atomic_store_n(&stands, false, __ATOMIC_RELAXED);
    }
  });
  return stands;
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
