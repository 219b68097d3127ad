// Scaled integers for a linear layer whose weight is read in place. With no pass over the whole
// weight there is no balance, so the sums are checked instead.
#pragma once

#include "cpu/kernels/matmul/epilogue.h"
#include "cpu/kernels/matmul/scaled.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

// Writes one block of up to kLanes input rows as a vector of a panel that is `width` wide, and
// marks those that are `drowned`. `floats` is room for twice as many rows of the block and a line.
// Returns false if a row is not finite, or is so large or small that its sums might not be.
bool scale_inputs(const Linear& linear, Span rows, Span block, float* floats, float* to,
                  int64_t width, Ints& drowned);

// One block of some outputs' weights. Returns false if integers do not suit them.
bool scale_band(const Linear& linear, Span outputs, Span block, const ScaledRows& to);

// Compares each row of sums with the error that its scales imply.
class SumCheck {
 public:
  explicit SumCheck(const Linear& linear);

  // For a region of up to kLanes rows. `sums` is [output][row], `input_scales` is [block][row], and
  // `weight_squares` sums the squares of the region's weights' scales in each block. A row that is
  // too small, or drowned, is summed again in floats, into `turned`. Returns false if most are.
  bool mend(const Region& region, Ints drowned, const Rows& sums, const Rows& input_scales,
            const double* weight_squares, const MutableRows& turned) const;

 private:
  void sum_in_floats(int64_t row, Span outputs, float* sums) const;

  const Linear& l_;
  const int64_t blocks_;
  const double allowed_;  // the error's variance, over the sums' mean square
};

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
