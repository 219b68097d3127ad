// What the two passes of a recurrent layer share.
#pragma once

#include "cpu/kernels/isa/activations.h"
#include "cpu/kernels/matmul/tile.h"
#include "cpu/recurrence.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

inline constexpr int64_t kRowsAtOnce = 2 * kWholeTiles;
// Features in a panel of the backward pass. Wider ones would not share out evenly.
inline constexpr int64_t kBackWidth = 2 * kLanes;

INTEL_EXT_INLINE Vec tangent(Vec x) { return activate<Activation::tanh>(x, Vec{}, Vec{}); }

// One line of each row, which the hardware would not foresee. `array` may be null.
INTEL_EXT_INLINE void prefetch_columns(const float* array, int64_t stride, Span rows,
                                       int64_t column) {
  for (int64_t i = 0; array && i < rows.count; ++i)
    __builtin_prefetch(array + (rows.first + i) * stride + column, 0, 2);
}

// Calls `body(block, next)`, where `next` is the block that the thread will likely take after it.
// With few rows a block's time goes to reading its weights, which must then stay with one core.
template <class Body>
void for_each_block(int64_t blocks, int64_t rows, double cycles_each, bool from_the_end,
                    const Threads& threads, const Body& body) {
  const int workers = workers_for(threads, blocks * cycles_each);
  const int64_t groups = min(blocks, workers * (rows < 8 ? 1 : 4));
  parallel(threads, workers, groups, [&](Tasks& tasks) {
    for (int64_t group; (group = tasks.next()) >= 0;) {
      const int64_t first = blocks * group / groups, end = blocks * (group + 1) / groups;
      const bool turns = from_the_end && groups <= workers;
      for (int64_t i = first; i < end; ++i) {
        const int64_t block = turns ? first + end - 1 - i : i;
        body(block, turns ? max(0, block - 1) : block + 1);
      }
    }
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
