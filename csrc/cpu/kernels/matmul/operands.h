// Bringing a piece of a strided matrix into the form that a tile reads.
#pragma once

#include "cpu/kernels/matmul/tile.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

// `count` lines of `length` elements, which a product sums over. One of the strides is 1.
struct Lines {
  const void* data;
  Dtype dtype;
  int64_t count;
  int64_t length;
  int64_t line_stride;
  int64_t element_stride;
};

// The distance in steps between staged rows. The extra line keeps them in different cache sets.
constexpr int64_t staged_stride(int64_t steps) { return round_up(steps, 32) + 16; }

// Writes [line][step], with rows `stride` steps apart.
void stage_rows(const Lines& lines, float* to, int64_t stride);

// Writes [step][line], with zeros from the last line up to `width`, which is whole vectors.
void stage_panel(const Lines& lines, float* to, int64_t width);

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
