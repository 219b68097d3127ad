// An op's epilogue in the form that the CPU kernels read.
#pragma once

#include <memory>

#include "cpu/kernels.h"
#include "ops/calls.h"

namespace intel_ext::ops {

// The norm is folded into a scale and a shift on every call, which takes about a microsecond and
// can never be stale.
class BoundEpilogue {
 public:
  // `out` is dense, with its channels, on `channel_axis`, innermost.
  BoundEpilogue(const char* op, const Layer& layer, const at::Tensor& out, int64_t channel_axis);

  const cpu::Epilogue& get() const { return epilogue_; }

  // Finishes `sums`, which have the layout of `out` and may be `out` itself.
  void apply(const at::Tensor& sums) const;

 private:
  cpu::Rows bind_residual(const OptionalTensor& residual, const at::Tensor& out,
                          int64_t channel_axis, at::Tensor& kept) const;

  int64_t channels_;
  std::unique_ptr<float[]> per_channel_;
  at::Tensor before_;
  at::Tensor after_;
  cpu::Epilogue epilogue_;
};

}  // namespace intel_ext::ops
