// Moving batched tensors, [batch, channels, ...], between channels-first and channels-last.
#pragma once

#include "ops/calls.h"

namespace intel_ext::ops {

// intel_ext::match_layout: `input`, or a copy of it, in the layout that stock gives to a
// convolution of `source`, or to `leader` plus that. Without either it is channels-first.
INTEL_EXT_API at::Tensor match_layout(const at::Tensor& input, const OptionalTensor& source,
                                      const OptionalTensor& leader);

// The rest are for plain CPU tensors, and are unseen by autograd.

// Whether the tensor has no gaps, with channels innermost.
INTEL_EXT_API bool is_dense_channels_last(const at::Tensor& tensor);

at::Tensor empty_channels_last(at::IntArrayRef sizes, at::ScalarType dtype);

// Each copies only if it must.
at::Tensor to_channels_last(const at::Tensor& tensor);
at::Tensor to_channels_first(const at::Tensor& tensor);

}  // namespace intel_ext::ops
