// An op's epilogue in the form that the CPU kernels read.
#pragma once

#include "cpu/kernels.h"
#include "ops/calls.h"
#include "ops/emitter.h"

namespace intel_ext::ops {

// An epilogue whose values for each channel are still the layer's own. They are folded into a scale
// and a shift on every run, which takes about a microsecond and can never be stale.
struct Tail {
  // Its arrays are valid until this thread's next call for that `place` in a stage.
  cpu::Epilogue folded(int64_t place = 0) const;

  cpu::Epilogue epilogue;
  int64_t channels = 0;
  cpu::Rows bias, mean, variance, norm_weight, norm_bias, slope;  // one row each, or no data
  bool shares_slope = false;
  float epsilon = 0;
};

class BoundEpilogue {
 public:
  // `out` is dense, with its channels, on `channel_axis`, innermost.
  BoundEpilogue(const char* op, const Layer& layer, const at::Tensor& out, int64_t channel_axis,
                Emitter& emit = Emitter::at_once());

  // Valid while this and the layer are.
  const Tail& get() const { return tail_; }

  // Finishes `sums`, which have the layout of `out` and may be `out` itself.
  void apply(const at::Tensor& sums) const;

 private:
  cpu::Rows bind_values(const OptionalTensor& values);
  cpu::Rows bind_residual(const OptionalTensor& residual, const at::Tensor& out,
                          int64_t channel_axis);

  Emitter& emit_;
  Tail tail_;
  c10::SmallVector<at::Tensor, 2> kept_;
};

}  // namespace intel_ext::ops
