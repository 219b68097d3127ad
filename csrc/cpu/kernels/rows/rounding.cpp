// Activations from floats to bytes.

#include "cpu/kernels/isa/activations.h"
#include "cpu/kernels/isa/bytes.h"
#include "cpu/kernels/isa/partition.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

template <class Body>
INTEL_EXT_INLINE void for_vectors(int64_t columns, const Body& body) {
  int64_t j = 0;
  for (; j + kLanes <= columns; j += kLanes) body(j, kLanes);
  if (j < columns) body(j, columns - j);
}

// How far a row reaches to either side of zero, and the sum of its magnitudes.
struct Reach {
  float above, below, total;
};

// Of the elements up to `limit`. The total is NaN if the row is not finite.
template <Dtype kDtype, bool kIsLimited>
Reach reach_of(const char* row, int64_t columns, float limit = 0) {
  Vec above = {}, below = {}, total = {};
  for_vectors(columns, [&](int64_t j, int64_t count) INTEL_EXT_ALWAYS {
    Vec x = load(element(row, kDtype, j), kDtype, count);
    if (kIsLimited) x = absolute(x) > limit ? Vec{} : x;
    above = at_least(x, above);
    below = at_least(-x, below);
    total += absolute(x) * (1.f / kMostIntegerInputs);  // which cannot overflow
  });
  const float sum = sum_lanes(total);
  return {largest_lane(absolute(above)), largest_lane(absolute(below)), sum + (sum - sum)};
}

// Finds the row's grid and its outliers, and returns the grid. That has zero on it. Its scale is
// NaN if the row is not finite, and so then is the result.
template <Dtype kDtype>
Grid survey_row(const char* row, int64_t columns, Outlier* outliers) {
  Reach reach = reach_of<kDtype, false>(row, columns);
  const float limit = reach.total * (float(kOutlierFactor * kMostIntegerInputs) / columns);
  if (reach.above > limit || reach.below > limit) {
    Outlier* const end = outliers + most_outliers(columns) - 1;
    for_vectors(columns, [&](int64_t j, int64_t count) INTEL_EXT_ALWAYS {
      const Vec x = load(element(row, kDtype, j), kDtype, count);
      for (uint32_t lanes = lane_bits(absolute(x) > limit); lanes && outliers != end;
           lanes &= lanes - 1) {
        const int lane = __builtin_ctz(lanes);
        *outliers++ = {static_cast<int32_t>(j + lane), x[lane]};
      }
    });
    reach = reach_of<kDtype, true>(row, columns, limit);
  }
  outliers->input = -1;
  const float scale = reach.above / 255 + reach.below / 255 + reach.total * 0;
  const float step = scale < kLeastScale ? kLeastScale : scale;
  return {step, static_cast<float>(to_levels(splat(reach.below / step))[0])};
}

// Returns whether the columns are finite.
template <Dtype kDtype>
bool round_row(const Rounding r, int64_t row, Span columns) {
  const char* input = element(r.input, row, columns.first);
  Outlier* outliers = r.grid ? nullptr : r.outliers + row * most_outliers(r.columns);
  const Grid grid =
      r.grid ? *r.grid : r.row_grids[row] = survey_row<kDtype>(input, r.columns, outliers);
  const float inverse = 1 / grid.scale;
  uint8_t* out = r.out + row * r.out_stride + columns.first;
  Ints broken = {};
  for_vectors(columns.count, [&](int64_t j, int64_t count) INTEL_EXT_ALWAYS {
    Vec x = load(element(input, kDtype, j), kDtype, count);
    broken |= (Ints)(x - x);
    if (r.smoothing) x *= load(r.smoothing + columns.first + j, Dtype::f32, count);
    store_bytes(out + j, to_levels(x * inverse + grid.zero), count);
  });
  for (; outliers && outliers->input >= 0; ++outliers) out[outliers->input] = grid.zero;
  return sum_lanes((Vec)broken) == 0;
}

}  // namespace

bool round_to_bytes(const Rounding& r, const Threads& threads) {
  constexpr int64_t kTaskElements = 8192;
  const Pieces across(r.columns, r.grid ? kTaskElements : r.columns);
  const Pieces down(r.rows, ceil_div(kTaskElements, r.columns));
  bool finite = true;
  const int workers = workers_for(threads, 6.0 * r.rows * r.columns / kLanes);
  parallel(threads, workers, down.count * across.count, [&](Tasks& tasks) {
    with_dtype(r.input.dtype, [&](auto dtype) {
      for (int64_t task; (task = tasks.next()) >= 0;) {
        const auto [first, count] = down[task / across.count];
        for (int64_t i = 0; i < count; ++i) {
          if (!round_row<decltype(dtype)::kDtype>(r, first + i, across[task % across.count]))
            __atomic_store_n(&finite, false, __ATOMIC_RELAXED);
        }
      }
    });
  });
  return finite || !r.grid;
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
