// The gradients of a linear layer's or a convolution's input and weight.
#pragma once

#include "ops/activations.h"
#include "ops/checks.h"

namespace intel_ext::ops {

// `gradient` and `input` are in the dtype that the layer computes in.
struct LayerBackward {
  at::Tensor gradient;
  at::Tensor input;   // defined if the weight's gradient is wanted
  at::Tensor weight;  // defined if the input's is
  at::IntArrayRef input_sizes;
  at::IntArrayRef weight_sizes;
  bool column_major_weight;  // of a linear layer, whose gradient is then so too
  Policy policy;
  bool on_kernels;  // or else in differentiable stock ops
};

struct LayerGradients {
  at::Tensor input;
  at::Tensor weight;
};

LayerGradients linear_gradients(const LayerBackward& backward);
// For a batched input, with the same padding at both ends of each axis.
LayerGradients convolution_gradients(const LayerBackward& backward, const ConvolutionShape& shape,
                                     bool transposed, int64_t groups);

// With exactly the strides that stock gives a new tensor in that layout, on axes of one element
// too: DDP compares them. It is differentiable where gradients are being recorded.
at::Tensor gradient_in_layout(const at::Tensor& gradient, bool channels_last);

// In stock ops, for "none" and the activations that save their result.
at::Tensor pass_back_from_result(const Activation& activation, const at::Tensor& gradient,
                                 const at::Tensor& result);

}  // namespace intel_ext::ops
