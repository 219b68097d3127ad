// Where a convolution's taps fall.
#pragma once

#include "cpu/kernels/matmul/tile.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

inline bool is_pointwise(const Axis& a) {
  return a.kernel == 1 && a.stride == 1 && a.padding == 0 && a.input == a.output;
}

// The outputs for which this tap lies inside the input.
inline Span outputs_inside(const Axis& a, int64_t tap) {
  const int64_t offset = tap * a.dilation - a.padding;
  const int64_t first = min(a.output, ceil_div(max(0, -offset), a.stride));
  return {first, clamp(ceil_div(max(0, a.input - offset), a.stride), first, a.output) - first};
}

// The input's image that one of the result's reads through a tap along the depth.
struct Slice {
  INTEL_EXT_INLINE Slice(const Convolution& c, int64_t image, int64_t tap) {
    const Axis& a = c.depth;
    const int64_t volume = a.output > 1 ? image / a.output : image;
    const int64_t z = (image - volume * a.output) * a.stride - a.padding + tap * a.dilation;
    is_inside = 0 <= z && z < a.input;
    offset = volume * c.batch_stride + z * a.input_stride;
  }

  bool is_inside;
  int64_t offset;
};

// The share of the direct algorithm's work that the dense kernel does. Where much of it would be on
// padding, as with wide dilations and small volumes, the kernel takes one tap at a time, and only
// for the pixels that have it inside. That makes its tiles a fifth slower.
inline double share_of_work(const Convolution& c) {
  if (c.filter.inputs < 64 || c.filter.taps == 1) return 1;
  const auto share = [](const Axis& a) {
    int64_t inside = 0;
    for (int64_t tap = 0; tap < a.kernel; ++tap) inside += outputs_inside(a, tap).count;
    return double(inside) / a.kernel / a.output;
  };
  const double slowed = 1.2 * share(c.depth) * share(c.height) * share(c.width);
  return slowed < 0.9 ? slowed : 1;
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
