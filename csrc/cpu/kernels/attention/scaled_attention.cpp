#include "cpu/kernels/attention/scaled_attention.h"

#include "cpu/kernels/isa/bytes.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

bool scale_values(const Rows& values, int64_t keys, int64_t features, float* to, int64_t stride,
                  float* scales) {
  bool suits = true;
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
        const Bits levels = (Bits)to_nearest(scaled);
        store(pair + j, (Vec)(key % 2 ? (Bits)load(pair + j) | levels << 16 : levels & 0xffff));
      }
      suits = (peak == 0 || (peak > 0x1p-50f && peak < 0x1p50f)) &&
              2 * sum_lanes(to_floats(drowned)) <= features;
    }
  });
  return suits;
}

void scale_weights_of_keys(float* weights, int64_t keys, int64_t width, Vec sum, Vec peak) {
  const Vec scale =
      at_least(at_least(sum * (1 / kWeightSum), peak * (1 / kRowNorm)), splat(0x1p-100f));
  const Vec factor = 1.f / scale;
  const auto levels = [&](int64_t key) INTEL_EXT_ALWAYS {
    return (Bits)to_nearest(load(weights + key * width) * factor);
  };
  for (int64_t step = 0; step < keys / 2; ++step)
    store(weights + (step + 1) * width, (Vec)(levels(2 * step) | levels(2 * step + 1) << 16));
  if (keys % 2) store(weights + (keys / 2 + 1) * width, (Vec)levels(keys - 1));
  store(weights, scale + sum * 0.f);  // which keeps a NaN
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
