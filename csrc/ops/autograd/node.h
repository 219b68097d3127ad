// What our autograd nodes share.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "ops/host.h"
#include "ops/memory.h"

namespace intel_ext::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Around each forward and backward pass. The latter may have been started inside autocast.
struct NodeScope {
  TrainingMemory memory;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

// What a node keeps besides its saved tensors. Its optional tensors are its first arguments.
struct NodeState : torch::CustomClassHolder {
  template <class State>
  static State& make(AutogradContext* context, std::initializer_list<bool> given) {
    auto state = c10::make_intrusive<State>();
    state->is_given = given;
    context->saved_data["state"] = c10::IValue::make_capsule(state);
    return *state;
  }

  template <class State>
  static const State& of(AutogradContext* context) {
    return static_cast<const State&>(*context->saved_data["state"].toCapsule());
  }

  // Autograd counts only the tensors that were given.
  bool wants(AutogradContext* context, int argument) const {
    return is_given[argument] && context->needs_input_grad(std::count(
                                     is_given.begin(), is_given.begin() + argument, true));
  }

  c10::SmallVector<bool, 8> is_given;
};

// Whether this backward pass may run on the kernels.
inline bool is_first_order(const at::Tensor& gradient) {
  return !at::GradMode::is_enabled() && is_plain(gradient);
}

inline OptionalTensor present(const OptionalTensor& tensor) {
  return given(tensor) ? tensor : std::nullopt;
}

}  // namespace intel_ext::ops
