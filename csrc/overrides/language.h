// Formulas that language models write out in several stock ops, each as one kernel.
//
// These return nothing where the stock ops must run: for autograd, a trace or autocast, and for
// shapes or dtypes that would broadcast or promote.
#pragma once

#include "ops/calls.h"

namespace intel_ext::overrides {

INTEL_EXT_API ops::OptionalTensor rms_norm(const at::Tensor& input, const at::Tensor& weight,
                                           double epsilon);

// `input` is [batch, head, token, feature], and the others broadcast to it.
INTEL_EXT_API ops::OptionalTensor rotary(const at::Tensor& input, const at::Tensor& cosines,
                                         const at::Tensor& sines);

}  // namespace intel_ext::overrides
