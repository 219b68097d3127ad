// Attention's two products in 16-bit integers.
//
// Scores are those of scaled.h. For the second product each value has a scale of its own, which
// goes into its weight. So a key that is hidden has no say in how the others are rounded.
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

// Writes [pair of keys][`stride`] and each key's scale. Returns false if a value is not finite, or
// if its outliers leave most of its features fewer digits than bf16 has.
bool scale_values(const Rows& values, int64_t keys, int64_t features, float* to, int64_t stride,
                  float* scales);

// Turns one vector of [key][`width`], which are not negative, into a step of scales and then the
// steps.
void scale_weights_of_keys(float* weights, int64_t keys, int64_t width, Vec sum, Vec peak);

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
