// Attention's operands, as its two passes take them.
#pragma once

#include "cpu/attention.h"
#include "overrides/kernels.h"

namespace intel_ext::overrides {

inline cpu::Heads heads_of(const at::Tensor& t) {
  return {t.const_data_ptr(), ops::dtype_of(t), t.stride(0), t.stride(1), t.stride(2)};
}

// All but the results, if the kernels take these operands. `mask`, which is an addend, becomes the
// tensor that they read.
std::optional<cpu::Attention> describe_attention(Emitter& emit, const at::Tensor& query,
                                                 const at::Tensor& key, const at::Tensor& value,
                                                 OptionalTensor& mask, bool causal,
                                                 std::optional<double> scale);

// For a call that no backward pass follows.
cpu::Method attention_method(const Emitter& emit, const cpu::Attention& attention);

// Without the axes that it was expanded along, but for the keys'.
at::Tensor stored_part(at::Tensor mask);

// Minus infinity where a boolean mask is `hidden`, and zero elsewhere. Any other stays as it is.
OptionalTensor mask_as_addend(Emitter& emit, const at::Tensor& mask, bool hidden);

}  // namespace intel_ext::overrides
