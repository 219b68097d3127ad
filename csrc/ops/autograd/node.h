// What our autograd nodes share.
#pragma once

#include <ATen/ops/from_blob.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/host.h"
#include "runtime/memory.h"

namespace intel_ext::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Around each forward and backward pass. The latter may have been started inside autocast.
struct NodeScope {
  TrainingMemory memory;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

// A result that the loss leaves out, as under DDP, has an undefined gradient. Our nodes hand that
// on, as stock's do: zeros in its place would let weight decay and momentum move unused weights.
inline void keep_gradients_undefined(AutogradContext* context) {
  context->set_materialize_grads(false);
}

// What a node keeps besides its saved tensors. Its optional tensors are its first arguments.
struct NodeState {
  template <class State>
  static State& make(AutogradContext* context, std::initializer_list<bool> given) {
    // As a tensor, which compiled autograd can hand back to us where a capsule would stop it.
    State* state = new State();
    const at::Tensor owner = at::from_blob(
        state, {sizeof(State)}, [](void* data) { delete static_cast<State*>(data); }, at::kByte);
    context->saved_data["state"] = owner;
    state->is_given = given;
    return *state;
  }

  template <class State>
  static const State& of(AutogradContext* context) {
    return *static_cast<const State*>(context->saved_data["state"].toTensor().const_data_ptr());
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

// Whether a node may write over the gradient that it was given, which is half again as fast as
// filling new memory. It must be asked before the node makes another reference.
inline bool is_spare(const at::Tensor& gradient) {
  return gradient.use_count() == 1 && gradient.storage().use_count() == 1 &&
         gradient.storage().resizable() && !gradient.is_view() && !gradient.requires_grad() &&
         gradient.is_non_overlapping_and_dense();
}

// Fills in the gradients that are wanted, of `arguments`, by running `twin(arguments)` again.
template <class Twin>
void differentiate_again(AutogradContext* context, const NodeState& state, variable_list arguments,
                         const at::Tensor& gradient, variable_list& results, const Twin& twin) {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode recording(true);
  variable_list points;
  std::vector<size_t> wanted;
  for (size_t i = 0; i < arguments.size(); ++i) {
    at::Tensor& t = arguments[i];
    if (!t.defined() || !state.wants(context, i)) continue;
    // An alias, or its gradient would take in those of other arguments that depend on it.
    points.push_back(t = t.requires_grad() ? t.alias() : t.detach().requires_grad_());
    wanted.push_back(i);
  }
  if (points.empty()) return;
  const variable_list found =
      torch::autograd::grad({twin(arguments)}, points, {gradient}, {}, create_graph);
  for (size_t i = 0; i < found.size(); ++i) results[wanted[i]] = found[i];
}

// A hook may hand a saved tensor back in another layout or dtype.
inline at::Tensor as_saved(const at::Tensor& saved, at::ScalarType dtype) {
  return saved.to(dtype).contiguous();
}

inline OptionalTensor present(const OptionalTensor& tensor) {
  return given(tensor) ? tensor : std::nullopt;
}

}  // namespace intel_ext::ops
