// The ops on the CPU: from checked tensors to a kernel, along the chosen route.
#pragma once

#include "cpu/kernels.h"
#include "ops/calls.h"
#include "ops/emitter.h"

namespace intel_ext::ops {

at::Tensor linear_cpu(const Layer& layer, Emitter& emit = Emitter::at_once());
at::Tensor convolution_cpu(const Layer& layer, const Geometry& geometry,
                           Emitter& emit = Emitter::at_once());

// The sizes of the result, if it is images that our kernel writes in channels-last, and which no
// other layout describes. `convolve_into` takes only such a layer.
std::optional<at::DimVector> sizes_on_our_kernel(const Layer& layer, const Geometry& geometry);
// `out` may be a slice of a wider tensor's channels. `gate` is as in `cpu::Convolution`.
void convolve_into(const at::Tensor& out, const Layer& layer, const Geometry& geometry,
                   Emitter& emit, const float* gate = nullptr);

// Whether our kernel takes a packed copy of a linear layer's weight, and its call if not.
bool packs_weight(const Layer& layer);
cpu::Linear linear_in_place(const Layer& layer, const at::Tensor& rows, const at::Tensor& weight);

}  // namespace intel_ext::ops
