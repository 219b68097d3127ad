// An op's epilogue in the form that the CPU kernels read.
#pragma once

#include "ops/steps.h"

namespace intel_ext::ops {

class BoundEpilogue {
 public:
  // `out` is dense, with its channels, on `channel_axis`, innermost.
  BoundEpilogue(const char* op, const Layer& layer, const at::Tensor& out, int64_t channel_axis);

  // Valid while this and the layer are.
  const Tail& get() const { return tail_; }

  // Finishes `sums`, which have the layout of `out` and may be `out` itself.
  void apply(const at::Tensor& sums) const;

 private:
  cpu::Rows bind_values(const OptionalTensor& values);
  cpu::Rows bind_residual(const OptionalTensor& residual, const at::Tensor& out,
                          int64_t channel_axis);

  Tail tail_;
  c10::SmallVector<at::Tensor, 2> kept_;
};

}  // namespace intel_ext::ops
