#include "cpu/kernels/attention/scaled_attention.h"

#include "cpu/kernels/isa/bytes.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

bool scale_values(const Rows& values, int64_t keys, int64_t features, float* to, int64_t stride,
                  float* scales) {
  bool suits = true;
  float* const highest = to + ceil_div(keys, 2) * stride;  // each feature's level
  for (int64_t j = 0; j < features; j += kLanes) store(highest + j, Vec{});
  with_dtype(values.dtype, [&, values](auto dtype) {
    for (int64_t key = 0; key < keys && suits; ++key) {
      const char* from = element(values.data, dtype, key * values.stride);
      const auto get = [&](int64_t j) INTEL_EXT_ALWAYS {
        return load(element(from, dtype, j), dtype, features - j);
      };
      Ints largest = {};  // as bits, so that NaN wins
      for (int64_t j = 0; j < features; j += kLanes) {
        const Ints size = (Ints)absolute(get(j));
        largest = size > largest ? size : largest;
      }
      const float peak = largest_lane((Vec)largest), factor = peak > 0 ? kValuePeak / peak : 0;
      scales[key] = peak;
      float* const pair = to + key / 2 * stride;
      Ints drowned = {};
      for (int64_t j = 0; j < features; j += kLanes) {
        const Vec x = get(j), scaled = x * factor;
        drowned -= x != 0.f && absolute(scaled) < 128.f;
        store(highest + j, at_least(load(highest + j), absolute(scaled)));
        const Bits levels = (Bits)to_nearest(scaled);
        store(pair + j, (Vec)(key % 2 ? (Bits)load(pair + j) | levels << 16 : levels & 0xffff));
      }
      suits = (peak == 0 || (peak > 0x1p-50f && peak < 0x1p50f)) &&
              2 * sum_lanes(to_floats(drowned)) <= features;
    }
  });
  for (int64_t j = 0; j < features; j += kLanes)
    suits &= !any_lane(load(highest + j) > 0.f && load(highest + j) < 256.f);
  return suits;
}

bool scale_shares(const float* weights, const float* value_scales, int64_t keys, int64_t width,
                  Vec sum, Vec peak, float* to) {
  const Vec scale =
      at_least(at_least(sum * (1 / kWeightSum), peak * (1 / kRowNorm)), splat(0x1p-100f));
  const Vec factor = 1.f / scale;
  Bits total = {};
  const auto levels = [&](int64_t key) INTEL_EXT_ALWAYS {
    const Bits level = (Bits)to_nearest(load(weights + key * width) * value_scales[key] * factor);
    total += level;
    return level;
  };
  store(to, scale);
  for (int64_t step = 0; step < keys / 2; ++step)
    store(to + (step + 1) * width, (Vec)(levels(2 * step) | levels(2 * step + 1) << 16));
  if (keys % 2) store(to + (keys / 2 + 1) * width, (Vec)levels(keys - 1));
  // A third of one rounding to bf16, or four times what chance makes of a full block's errors.
  return !any_lane(~(absolute(to_floats((Ints)total) * scale - sum) <= sum * 0x1p-11f + 0x1p-90f));
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
