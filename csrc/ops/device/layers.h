// The ops on a device, along its route. They record their own gradients.
#pragma once

#include "ops/checks.h"

namespace intel_ext::ops {

at::Tensor linear_device(const Layer& layer);
at::Tensor convolution_device(const Layer& layer, const Geometry& geometry);

// Makes those two the ops' kernels for this key. It is in ops/registration.cpp.
void register_layers_for(c10::DispatchKey key);

// The layer's bias and epilogue, on `sums` that are dense with their channels innermost.
at::Tensor finish_on_device(const char* op, const at::Tensor& sums, const Layer& layer,
                            int64_t channel_axis);

// `tensor`, or a copy that autograd follows, with its channels innermost and no gaps.
inline at::Tensor dense_along(const at::Tensor& tensor, int64_t channel_axis) {
  if (channel_axis == tensor.dim() - 1) return tensor.contiguous();
  if (tensor.dim() == 4) return tensor.contiguous(at::MemoryFormat::ChannelsLast);
  return tensor.movedim(channel_axis, -1).contiguous().movedim(-1, channel_axis);
}

}  // namespace intel_ext::ops
