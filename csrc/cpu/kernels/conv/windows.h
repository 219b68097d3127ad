// A convolution's windows as the right operand of a product, gathered a panel at a time. That
// product, with the result's gradient, is the gradient of the weight.
#pragma once

#include "cpu/kernels/matmul/operands.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

// Where one output pixel's first tap lies.
struct Corner {
  int64_t offset;  // in the input
  int64_t y;
  int64_t x;
};

void find_corners(const Convolution& c, Span pixels, Corner* corners);

// Writes [pixel][width], in the input's dtype, for `columns` of [tap][channel]. It may write one
// vector past the end.
void gather_windows(const Convolution& c, const Corner* corners, int64_t pixels, Span columns,
                    void* to, int64_t width);

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
