// The mean and variance of a row, in two passes over it.
#pragma once

#include "cpu/kernels/rows/row_sum.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

struct RowMoments {
  float mean;
  float variance;
};

// `value(j, count)` reads `count` elements from the jth on.
template <class Value>
INTEL_EXT_INLINE RowMoments moments_of(int64_t columns, const Value& value) {
  const auto around = [&](float mean) INTEL_EXT_ALWAYS {
    const auto square = [&](int64_t j, int64_t count) INTEL_EXT_ALWAYS {
      const Vec centred = value(j, count) - mean;
      return centred * centred;
    };
    return RowMoments{mean, sum_of(columns, square) / columns};
  };
  const RowMoments rough = around(sum_of(columns, value) / columns);
  if (rough.variance > rough.mean * rough.mean / 16) return rough;

  // The sum's rounding would show beside so small a spread, and a norm would blow it up. Distances
  // from the first element add up to exactly zero in a constant row.
  const float first = value(0, 1)[0], share = 1.f / columns;
  return around(first + sum_of(columns, [&](int64_t j, int64_t count) {
                  return (value(j, count) - first) * share;
                }));
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
