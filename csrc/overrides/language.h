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

// Attention without a mask, as a dense [batch, token, head, feature]. One query sees every key.
INTEL_EXT_API ops::OptionalTensor attend(const at::Tensor& query, const at::Tensor& key,
                                         const at::Tensor& value, bool causal, double scale);

// Copies into a dense `room` from its token `first` on, if it can. The two must fit.
INTEL_EXT_API bool copy_tokens(const at::Tensor& room, int64_t first, const at::Tensor& tokens);

}  // namespace intel_ext::overrides
