// The ops on the CPU: from checked tensors to a kernel, along the chosen route.
#pragma once

#include "ops/calls.h"
#include "ops/emitter.h"

namespace intel_ext::ops {

at::Tensor linear_cpu(const Layer& layer, Emitter& emit = Emitter::at_once());
at::Tensor convolution_cpu(const Layer& layer, const Geometry& geometry,
                           Emitter& emit = Emitter::at_once());

}  // namespace intel_ext::ops
