// RMSNorm and the rotary embedding, for their autograd nodes.
#pragma once

#include "cpu/normalization.h"
#include "ops/calls.h"
#include "ops/emitter.h"

namespace intel_ext::ops {

bool fits_rms_norm(const at::Tensor& input, const at::Tensor& weight);
// Along the last axis.
at::Tensor rms_norm(Emitter& emit, cpu::Addends addends, const at::Tensor& input,
                    const at::Tensor& weight, double epsilon);

// `input` is [batch, head, token, feature], and the others broadcast to it. Its first half ends at
// `low_end`, and its second begins at `high_start`.
bool fits_rotary(const at::Tensor& input, const at::Tensor& cosines, const at::Tensor& sines,
                 std::optional<int64_t> low_end, std::optional<int64_t> high_start);
at::Tensor rotary(Emitter& emit, const at::Tensor& input, const at::Tensor& cosines,
                  const at::Tensor& sines, bool passes_back);

}  // namespace intel_ext::ops
