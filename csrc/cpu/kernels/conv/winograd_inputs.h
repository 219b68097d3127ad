// The cells of 4x4 outputs that Winograd's algorithm cuts a layer into, and their inputs.
#pragma once

#include "cpu/kernels/conv/winograd_transforms.h"
#include "cpu/kernels/isa/elements.h"
#include "cpu/kernels/isa/partition.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET::winograd {

// An output pixel, and so also the first position of the padded input that it reads.
struct Corner {
  int64_t image, y, x;
};

struct Cells {
  explicit Cells(const Convolution& c)
      : across(ceil_div(c.width.output, kOutputs)),
        down(ceil_div(c.height.output, kOutputs)),
        count(c.batch * down * across) {}

  Corner corner(int64_t cell) const {
    const int64_t row = cell / across;
    return {row / down, row % down * kOutputs, cell % across * kOutputs};
  }

  int64_t across;
  int64_t down;
  int64_t count;
};

// The channels at a position of the padded input.
INTEL_EXT_INLINE const char* input_at(const Convolution& c, Corner at, const char* zeros) {
  const int64_t row = at.y - c.height.padding, column = at.x - c.width.padding;
  if (row < 0 || row >= c.height.input || column < 0 || column >= c.width.input) return zeros;
  return element(
      c.input, c.input_dtype,
      at.image * c.batch_stride + row * c.height.input_stride + column * c.width.input_stride);
}

class CellInput {
 public:
  CellInput(const Convolution& c, Corner at, const char* zeros) {
    for (int x = 0; x < kPoints; ++x) {
      for (int y = 0; y < kPoints; ++y)
        pixels_[x][y] = input_at(c, {at.image, at.y + y, at.x + x}, zeros);
    }
  }

  // Writes whole vectors of the channels to each plane. Planes are `plane` floats apart.
  template <Dtype kDtype>
  void transform(Span channels, Dtype rounding, float* to, int64_t plane) const {
    const auto [first, count] = channels;
    int64_t j = 0;
    for (; j + kLanes <= count; j += kLanes)
      transform_vector<kDtype, true>(first + j, kLanes, rounding, to + j, plane);
    if (j < count) transform_vector<kDtype, false>(first + j, count - j, rounding, to + j, plane);
  }

 private:
  template <Dtype kDtype, bool kWhole>
  INTEL_EXT_INLINE void transform_vector(int64_t channel, int64_t count, Dtype rounding, float* to,
                                         int64_t plane) const {
    Vec half[kPoints][kPoints];
    for (int x = 0; x < kPoints; ++x) {
      Vec d[kPoints];
      INTEL_EXT_UNROLL
      for (int y = 0; y < kPoints; ++y) {
        d[y] = load(element(pixels_[x][y], kDtype, channel), kDtype, kWhole ? kLanes : count);
      }
      if (rounding != Dtype::f32) {
        INTEL_EXT_UNROLL
        for (int y = 0; y < kPoints; ++y) d[y] = round_to(d[y], rounding);
      }
      transform_input(d, half[x]);
    }
    for (int y = 0; y < kPoints; ++y) {
      Vec d[kPoints], t[kPoints];
      INTEL_EXT_UNROLL
      for (int x = 0; x < kPoints; ++x) d[x] = half[x][y];
      transform_input(d, t);
      INTEL_EXT_UNROLL
      for (int x = 0; x < kPoints; ++x, to += plane) store(to, t[x]);
    }
  }

  const char* pixels_[kPoints][kPoints];
};

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET::winograd
