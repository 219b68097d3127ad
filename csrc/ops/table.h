// The ops that a program can run on our kernels without the dispatcher. Each op's file lists its
// own rows.
#pragma once

#include <ATen/core/boxing/impl/make_boxed_from_unboxed_functor.h>
#include <ATen/core/stack.h>

#include "ops/emitter.h"

namespace intel_ext::ops {

using torch::jit::Stack;

// Puts the results in place of the operands, which are plain CPU tensors that need no gradient. Or
// returns false, and the op's twin runs: the stock op, or the ops that it stands for.
using Emit = std::function<bool(Emitter&, Stack&)>;

// Calls `function` with the stack's values as `Args`, and puts its result there if there is one.
template <class... Args, class Function>
bool call_unboxed(Stack& stack, const Function& function) {
  TORCH_INTERNAL_ASSERT(stack.size() == sizeof...(Args));
  auto result = [&]<size_t... I>(std::index_sequence<I...>) {
    using c10::impl::decay_if_not_tensor, c10::impl::ivalue_to_arg;
    return function(
        ivalue_to_arg<typename decay_if_not_tensor<Args>::type, false>::call(stack[I])...);
  }(std::index_sequence_for<Args...>());
  if (result) stack.assign(1, *std::move(result));
  return result.has_value();
}

// Of a function that takes an emitter and then the op's arguments, and returns an optional result.
template <class Result, class... Args>
Emit unboxed(std::optional<Result> (*function)(Emitter&, Args...)) {
  return [function](Emitter& emit, Stack& stack) {
    return call_unboxed<Args...>(
        stack, [&](auto&&... args) { return function(emit, std::move(args)...); });
  };
}

// A constant of this type adds a row. `name` has its overload, as in "aten::mean.dim".
struct Row {
  Row(const std::string& name, Emit emit);

  template <class Result, class... Args>
  Row(const std::string& name, std::optional<Result> (*function)(Emitter&, Args...))
      : Row(name, unboxed(function)) {}
};

// The name of the row that stands for this op where a gradient is needed. Its operands may be any
// tensors, and it makes an autograd node.
inline std::string with_gradient(const std::string& name) { return name + " with gradient"; }

// Empty if there is no such row.
INTEL_EXT_API Emit find_row(const std::string& name);

}  // namespace intel_ext::ops
