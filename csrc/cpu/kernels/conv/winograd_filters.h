// The filters' side of Winograd's algorithm, from the packed weights that the direct kernel reads.
#pragma once

#include "cpu/kernels/conv/winograd_transforms.h"
#include "cpu/kernels/matmul/pack.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET::winograd {

// Those of one pair of vertical points.
inline constexpr int kPlanesAtOnce = 2 * kPoints;

// Calls `body.operator()<kPair>()` for the pair whose planes start there.
template <class Body>
INTEL_EXT_INLINE void with_planes_from(int64_t plane, const Body& body) {
  if (plane == 0) return body.template operator()<0>();
  if (plane == kPlanesAtOnce) return body.template operator()<1>();
  body.template operator()<2>();
}

// Writes that pair's planes for one vector of filters. `tap(i)` gives their nine taps.
template <int kPair, class Tap>
INTEL_EXT_INLINE void transform_taps(const Tap& tap, float* to, int64_t plane) {
  Vec rows[2][3];
  INTEL_EXT_UNROLL
  for (int x = 0; x < 3; ++x)
    transform_filter<kPair>(tap(x), tap(3 + x), tap(6 + x), rows[0][x], rows[1][x]);
  INTEL_EXT_UNROLL
  for (int y = 0; y < 2; ++y) {
    const auto& [g0, g1, g2] = rows[y];
    Vec u[kPoints];
    transform_filter<0>(g0, g1, g2, u[0], u[1]);
    transform_filter<1>(g0, g1, g2, u[2], u[3]);
    transform_filter<2>(g0, g1, g2, u[4], u[5]);
    INTEL_EXT_UNROLL
    for (int x = 0; x < kPoints; ++x) store(to + (y * kPoints + x) * plane, u[x]);
  }
}

// Trained filters have both signs at every tap, which their first few weights show. The others
// count, average, shift or mask, and their users rely on exact sums and on what a tap never reads.
inline bool has_mixed_taps(const Filter& f, const void* packed) {
  const Panels panels(f);
  int64_t mixed = 0;
  with_dtype(f.compute, [&](auto dtype) {
    for (int64_t tap = 0; tap < f.taps && mixed == tap; ++tap) {
      Ints positive = {}, negative = {};
      for (int64_t output = 0; output < f.outputs && mixed == tap; output += kLanes) {
        const PackedVector<decltype(dtype)::kDtype> weights(panels, packed, output);
        for (int64_t i = 0; i < f.inputs && mixed == tap; ++i) {
          positive |= weights(tap, i) > 0.f;
          negative |= weights(tap, i) < 0.f;
          mixed += any_lane(positive) && any_lane(negative);
        }
      }
    }
  });
  return mixed == f.taps;
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET::winograd
