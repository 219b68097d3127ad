// Sums along a row, and of two rows.
#pragma once

#include "cpu/kernels/isa/elements.h"
#include "cpu/kernels/isa/partition.h"
#include "cpu/kernels/isa/simd.h"
#include "cpu/normalization.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

// Four sums hide the adder's latency. Added to the total every 64 vectors, they keep the rounding
// error of a long row small.
template <class Term>
INTEL_EXT_INLINE float sum_of(int64_t columns, const Term& term) {
  Vec total = {};
  int64_t j = 0;
  while (j + 4 * kLanes <= columns) {
    Vec sums[4] = {};
    for (const int64_t end = min(columns, j + 64 * kLanes); j + 4 * kLanes <= end;
         j += 4 * kLanes) {
      INTEL_EXT_UNROLL
      for (int v = 0; v < 4; ++v) sums[v] += term(j + v * kLanes, kLanes);
    }
    total += sums[0] + sums[1] + (sums[2] + sums[3]);
  }
  for (; j < columns; j += kLanes) {
    const int32_t count = static_cast<int32_t>(min(kLanes, columns - j));
    total += lane_numbers() < count ? term(j, count) : Vec{};
  }
  return sum_lanes(total);
}

// Writes the `count` elements of `sum` from `first` on, if there are addends.
template <Dtype kDtype>
INTEL_EXT_INLINE void add_row(const Addends a, const void* sum, int64_t first, int64_t count) {
  for (int64_t j = 0; a.first && j < count; j += kLanes) {
    const Vec total = load(element(a.first, kDtype, first + j), kDtype, count - j) +
                      load(element(a.second, kDtype, first + j), kDtype, count - j);
    store(element(const_cast<void*>(sum), kDtype, first + j), total, kDtype, count - j);
  }
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
