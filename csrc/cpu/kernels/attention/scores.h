// A block's scores, for a vector of queries. The backward pass must get the forward pass's very
// ones.
#pragma once

#include "cpu/attention.h"
#include "cpu/kernels/isa/activations.h"
#include "cpu/kernels/isa/elements.h"
#include "cpu/kernels/isa/partition.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

class Scores {
 public:
  // `products` and `mask` are [key][`width`]. The latter is read only if `a` has one.
  INTEL_EXT_INLINE Scores(const Attention& a, int64_t query, Span keys, const float* products,
                          const float* mask, int64_t width)
      : scale_(splat(a.scale)),
        products_(products),
        mask_(a.mask.data ? mask : nullptr),
        width_(width),
        lead_(keys.first - query),
        open_(a.causal ? clamp(1 - lead_, 0, keys.count) : keys.count) {}

  // Of the block's ith key.
  INTEL_EXT_INLINE Vec operator[](int64_t i) const {
    Vec score = load(products_ + i * width_) * scale_;
    if (mask_) score += load(mask_ + i * width_);
    if (i < open_) return score;
    const int32_t first_lane = static_cast<int32_t>(min(lead_ + i, kLanes));
    return lane_numbers() >= first_lane ? score : splat(-kInfinity);
  }

 private:
  const Vec scale_;
  const float *const products_, *const mask_;
  const int64_t width_;
  const int64_t lead_;  // of the first key over the first query
  const int64_t open_;  // keys that every lane sees
};

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
