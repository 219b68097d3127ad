// Moving batched tensors, [batch, channels, ...], between channels-first and channels-last.
#pragma once

#include "ops/calls.h"
#include "ops/emitter.h"

namespace intel_ext::ops {

// intel_ext::match_layout: `input`, or a copy of it, in the layout that stock gives to a
// convolution of `source`, or to `leader` plus that. Without either it is channels-first.
INTEL_EXT_API at::Tensor match_layout(const at::Tensor& input, const OptionalTensor& source,
                                      const OptionalTensor& leader,
                                      Emitter& emit = Emitter::at_once());

// Whether a plain weight makes stock's convolution channels-last, on backends that have that
// layout.
INTEL_EXT_API bool weight_is_channels_last(const at::Tensor& weight);

// Whether stock gives this convolution of plain tensors a channels-last result. That depends on the
// backend that it picks, by device, dtype, sizes and threads. The op itself follows the simpler
// `result_is_channels_last`, since fake tensors must predict its strides.
INTEL_EXT_API bool stock_is_channels_last(const Operands& operands, const Geometry& geometry,
                                          at::ScalarType compute);

// `weight`, for a stock convolution of an input that only we made channels-last. Its gradient would
// otherwise follow that input.
at::Tensor with_own_gradient_layout(const at::Tensor& weight);

// The rest are for plain CPU tensors, and are unseen by autograd.

// Whether the tensor has no gaps, with channels innermost.
INTEL_EXT_API bool is_dense_channels_last(const at::Tensor& tensor);
// How far apart its pixels are if it is some channels of such a tensor, and otherwise 0.
int64_t pixel_stride(const at::Tensor& tensor);
// Of images that are dense in channels-last, and that no other layout describes.
bool has_channels_last_strides(const at::Tensor& tensor);

at::Tensor empty_channels_last(at::IntArrayRef sizes, at::ScalarType dtype,
                               Emitter& emit = Emitter::at_once());

// Each copies only if it must.
at::Tensor to_channels_last(const at::Tensor& tensor, Emitter& emit = Emitter::at_once());
at::Tensor to_channels_first(const at::Tensor& tensor, Emitter& emit = Emitter::at_once());

}  // namespace intel_ext::ops
