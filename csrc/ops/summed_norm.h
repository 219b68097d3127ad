// A residual sum that the norm which reads it makes on its way.
#pragma once

#include "cpu/normalization.h"
#include "ops/host.h"
#include "ops/table.h"

namespace intel_ext::ops {

// From a norm's row, whose `addends` come after the emitter, to one that takes two tensors in place
// of the input, and returns their sum and then its norm.
template <class... Args>
Emit with_sum(OptionalTensor (*norm)(Emitter&, cpu::Addends, const at::Tensor&, Args...)) {
  return [norm](Emitter& emit, Stack& stack) {
    if (!stack[0].isTensor() || !stack[1].isTensor()) return false;
    const at::Tensor first = stack[0].toTensor(), second = stack[1].toTensor();
    const at::ScalarType dtype = first.scalar_type();
    if (!has_kernels(dtype) || second.scalar_type() != dtype || first.sizes() != second.sizes() ||
        !first.is_contiguous() || !second.is_contiguous() || first.numel() == 0) {
      return false;
    }
    stack.erase(stack.begin());
    const at::Tensor sum = emit.result(first.sizes(), dtype);
    stack[0] = sum;
    const cpu::Addends addends = {first.const_data_ptr(), second.const_data_ptr()};
    if (!call_unboxed<const at::Tensor&, Args...>(
            stack, [&](auto&&... args) { return norm(emit, addends, args...); }))
      return false;
    stack.insert(stack.begin(), sum);
    return true;
  };
}

// The same row for an input that is there already.
template <class... Args>
Emit without_sum(OptionalTensor (*norm)(Emitter&, cpu::Addends, Args...)) {
  return [norm](Emitter& emit, Stack& stack) {
    return call_unboxed<Args...>(stack, [&](auto&&... args) { return norm(emit, {}, args...); });
  };
}

}  // namespace intel_ext::ops
