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

// Runs `work(Tasks&)` on each worker.
template <class Work>
void parallel(const Threads& threads, int workers, int64_t count, const Work& work) {
  run_tasks(
      threads, workers, count,
      [](const void* context, Tasks& tasks) { (*static_cast<const Work*>(context))(tasks); },
      &work);
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
