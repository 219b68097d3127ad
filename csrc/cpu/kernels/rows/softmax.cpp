// Softmax, a row at a time: its peak, the exponentials and their sum, and their scaling.

#include "cpu/kernels/isa/activations.h"
#include "cpu/kernels/isa/elements.h"
#include "cpu/kernels/rows/row_sum.h"
#include "cpu/normalization.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

template <int kBit = kLanes / 2>
INTEL_EXT_INLINE Vec highest_lane(Vec x) {
  Vec other = x;
  trade_lanes<kBit>(x, other);
  if constexpr (kBit > 1) return highest_lane<kBit / 2>(at_least(x, other));
  return at_least(x, other);
}

template <Dtype kDtype>
void soften_row(const char* input, char* out, int64_t columns, float* weights, float* logs) {
  const auto value = [&](int64_t j, int64_t count) INTEL_EXT_ALWAYS {
    return load(element(input, kDtype, j), kDtype, count);
  };
  // A NaN need not reach the peak, since it reaches the sum.
  Vec peaks[2] = {splat(-kInfinity), splat(-kInfinity)};
  int64_t j = 0;
  for (; j + 2 * kLanes <= columns; j += 2 * kLanes) {
    peaks[0] = at_least(peaks[0], value(j, kLanes));
    peaks[1] = at_least(peaks[1], value(j + kLanes, kLanes));
  }
  for (; j < columns; j += kLanes) {
    const Ints is_present = lane_numbers() < int32_t(columns - j);
    peaks[0] = is_present ? at_least(peaks[0], value(j, columns - j)) : peaks[0];
  }
  const Vec peak = highest_lane(at_least(peaks[0], peaks[1]));
  const float total = sum_of(columns, [&](int64_t at, int64_t count) INTEL_EXT_ALWAYS {
    const Vec weight = exp(value(at, count) - peak);
    store(weights + at, weight);
    return weight;
  });
  if (logs) logs[0] = peak[0], logs[1] = __builtin_logf(total);
  const Vec inverse = splat(1 / total);
  for (j = 0; j + kLanes <= columns; j += kLanes)
    store(element(out, kDtype, j), load(weights + j) * inverse, kDtype);
  if (j < columns) store(element(out, kDtype, j), load(weights + j) * inverse, kDtype, columns - j);
}

}  // namespace

void softmax(const Softmax& s, const Threads& threads) {
  const int64_t padded = round_up(s.columns, kLanes);
  const Pieces bands(s.rows, ceil_div(8192, padded));
  parallel(threads, workers_for(threads, s.rows * (14.0 * padded / kLanes + 60)), bands.count,
           [&](Tasks& tasks) {
             float* weights = reinterpret_cast<float*>(scratch(padded * sizeof(float)));
             with_dtype(s.dtype, [&](auto dtype) {
               for (int64_t task; (task = tasks.next()) >= 0;) {
                 const auto [first, count] = bands[task];
                 for (int64_t at = first * s.columns; at < (first + count) * s.columns;
                      at += s.columns) {
                   soften_row<decltype(dtype)::kDtype>(
                       element(s.input, dtype, at), element(s.out, dtype, at), s.columns, weights,
                       s.logs ? s.logs + 2 * (at / s.columns) : nullptr);
                 }
               }
             });
           });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
