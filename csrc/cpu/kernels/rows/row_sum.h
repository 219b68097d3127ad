// The sum of a term for each element of a row.
#pragma once

#include "cpu/kernels/isa/partition.h"
#include "cpu/kernels/isa/simd.h"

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

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
