// The ops when a gradient is needed. Each is made of up to two kinds of autograd node: a *layer*,
// which saves its input and weight, and a *tail*, which saves what its activation and norm need.
//
// What the kernels do not cover runs as the twin. A backward pass that is itself differentiated or
// transformed runs on stock ops.
#pragma once

#include "ops/calls.h"

namespace intel_ext::ops {

at::Tensor linear_with_gradient(const Layer& layer);
at::Tensor convolution_with_gradient(const Layer& layer, const Geometry& geometry);

struct TailCall {
  const char* op;
  // Without `norm_mean` there is no norm, but `norm_bias` is still added.
  Epilogue epilogue;
  bool batch_statistics = false;  // the norm's are the input's own, and so depend on it
  int64_t channel_axis = 1;
  bool channels_first = false;  // for the result
  bool as_twin = false;         // for tensors that are not plain
};

// The epilogue alone. `input` is plain and dense, with its channels innermost, and the residuals
// broadcast to it. The result has its dtype.
at::Tensor tail_with_gradient(const at::Tensor& input, TailCall call);

// `to_channels_first`, of a plain tensor.
at::Tensor channels_first_with_gradient(const at::Tensor& input);

}  // namespace intel_ext::ops
