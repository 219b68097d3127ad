// Each op in stock ops: its specification, its derivative, its shape rule for fake tensors, and its
// route on devices and dtypes that have no kernel.
#pragma once

#include "ops/checks.h"

namespace intel_ext::ops {

INTEL_EXT_API at::Tensor linear_twin(const Layer& layer);
INTEL_EXT_API at::Tensor convolution_twin(const Layer& layer, const Geometry& geometry);

// The dtype in which stock ops should compute the layer: float32 where this CPU would crawl in the
// layer's own.
at::ScalarType stock_dtype(const Layer& layer);
at::ScalarType stock_dtype(const at::Tensor& input, at::ScalarType compute);

// `operand`, rounded to `compute` and then given its `stock_dtype`.
inline at::Tensor for_stock(const at::Tensor& operand, at::ScalarType compute) {
  return operand.to(compute).to(stock_dtype(operand, compute));
}

// The epilogue's norm.
at::Tensor normalize(const at::Tensor& y, const Epilogue& epilogue, int64_t axes_after_channels);

// The epilogue from `before` on, for a `y` that has the layer's own shape.
at::Tensor finish_linear(at::Tensor y, const Layer& layer);
at::Tensor finish_convolution(at::Tensor y, const Layer& layer, const Geometry& geometry);

at::Tensor finish_tail(const char* op, at::Tensor y, const Layer& layer,
                       int64_t axes_after_channels);

// The convolution alone, on a batched input.
at::Tensor stock_convolution(const at::Tensor& input, const at::Tensor& weight,
                             const OptionalTensor& bias, const Geometry& geometry,
                             const ConvolutionShape& shape);

}  // namespace intel_ext::ops
