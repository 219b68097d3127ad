// The ops on the CPU: from checked tensors to a kernel, along the chosen route.
#pragma once

#include "ops/calls.h"

namespace intel_ext::ops {

at::Tensor linear_cpu(const Layer& layer);
at::Tensor convolution_cpu(const Layer& layer, const Geometry& geometry);

}  // namespace intel_ext::ops
