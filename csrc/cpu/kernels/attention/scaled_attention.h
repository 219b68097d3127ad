// Attention's two products in 16-bit integers.
//
// Scores are those of scaled.h. For the second product each value has a scale of its own, which
// goes into its weight. So a key that is hidden changes no other's levels, though it may send all
// to floats.
#pragma once

#include "cpu/kernels/matmul/scaled.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

// A value's largest level, and the sum of a query's levels in one block. With what rounding adds to
// the latter, their product is below 2^31. Each costs about a tenth of one rounding to bf16.
inline constexpr float kValuePeak = 4096;
inline constexpr float kWeightSum = 524000;

// Whether scores from operands of these scales change no weight by more than bf16 would.
INTEL_EXT_INLINE bool are_scores_exact(Vec query_scales, float key_scale, float factor) {
  constexpr float kAllowed = 0.75f * 0.42f * 0x1p-8f;
  const Vec step = query_scales * key_scale * factor;
  return are_ordinary(query_scales) &&
         !any_lane(~(step * step <= float(kAllowed * kAllowed / kSumVariance)));
}

// Writes [pair of keys][`stride`], uses one row more, and writes each key's scale. Returns false if
// a value is not finite, or if large features leave others fewer digits than bf16 has.
bool scale_values(const Rows& values, int64_t keys, int64_t features, float* to, int64_t stride,
                  float* scales);

// Writes a step of scales and then the steps, for one vector of [key][`width`] times the values'
// scales. `sum` and `peak` are those products'. Returns false if rounding has changed their sum,
// as it does to the many small weights beside an attention sink.
bool scale_shares(const float* weights, const float* value_scales, int64_t keys, int64_t width,
                  Vec sum, Vec peak, float* to);

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
