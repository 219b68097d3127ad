// The oneDNN inside torch, reached through its dispatcher ops: libtorch exports no dnnl symbol.
//
// On the CPU its fused tails are not used, since its ReLU and hardtanh turn NaN into 0.
#pragma once

#include "ops/checks.h"

namespace intel_ext::ops::onednn {

// Whether it is present, enabled, and has instructions for this dtype on this CPU.
INTEL_EXT_API bool computes_natively(at::ScalarType dtype);

struct Activation {
  const char* name;
  const char* algorithm;
};

// On plain weights, for devices where we have no epilogue of our own.
at::Tensor fused_linear(const at::Tensor& rows, const at::Tensor& weight,
                        const OptionalTensor& bias, const Activation& activation);
at::Tensor fused_convolution(const at::Tensor& input, const at::Tensor& weight,
                             const OptionalTensor& bias, int64_t groups,
                             const ConvolutionShape& shape, const Activation& activation);

// The sums alone, in the layer's compute dtype, on a weight that is reordered once.
at::Tensor linear(const Layer& layer, const at::Tensor& rows);
// `input` is 2-D, batched and channels-last.
at::Tensor convolution(const Layer& layer, const at::Tensor& input, int64_t groups,
                       const ConvolutionShape& shape);

}  // namespace intel_ext::ops::onednn
