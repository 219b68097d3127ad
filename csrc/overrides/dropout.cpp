// dropout, which keeps a bit for each element where stock keeps a float, and bernoulli_.

#include "cpu/table.h"
#include "ops/autograd/node.h"
#include "overrides/masks.h"

namespace intel_ext::overrides {
namespace {

using namespace ops;

// Copying the generator's state costs as much as 50 of stock's draws.
constexpr int64_t kFewestDraws = 256;

bool can_be_drawn(const at::Tensor& t) {
  return t.numel() >= kFewestDraws && t.is_non_overlapping_and_dense() && draws_as_stock();
}

struct DropoutState : NodeState {
  at::DimVector strides;
  float factor;
};

}  // namespace

struct Dropout : torch::autograd::Function<Dropout> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, double kept) {
    const NodeScope scope;
    keep_gradients_undefined(context);
    DropoutState& s = NodeState::make<DropoutState>(context, {true});
    s.strides = input.strides();
    // Stock's mask has the input's dtype.
    const cpu::Dtype dtype = dtype_of(input);
    const float factor = 1 / static_cast<float>(kept);
    kernels().convert(&s.factor, cpu::Dtype::f32, &factor, cpu::Dtype::f32, 1, dtype);
    const at::Tensor mask = draw_mask(input.numel(), kept);
    context->save_for_backward({mask});
    at::Tensor out = empty_result(input.sizes(), s.strides, input.scalar_type());
    apply_mask(out, input, mask, s.factor);
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const at::Tensor& gradient = gradients[0];
    if (!gradient.defined()) return variable_list(2);
    const NodeScope scope;
    const DropoutState& s = NodeState::of<DropoutState>(context);
    const at::Tensor mask = as_saved(context->get_saved_variables()[0], at::kByte);
    const bool is_alike = is_first_order(gradient) && gradient.strides().equals(s.strides);
    const at::Tensor out = is_alike && is_spare(gradient)
                               ? gradient
                               : empty_result(gradient.sizes(), s.strides, gradient.scalar_type());
    apply_mask(out, is_alike ? gradient : at::Tensor(), mask, s.factor);
    return {is_alike ? out : gradient.mul(out), {}};
  }
};

OptionalTensor dropout(const at::Tensor& input, double probability, bool train) {
  if (!train || !(probability > 0 && probability < 1) || !is_plain(input) || !can_be_drawn(input))
    return {};
  // The strides of an axis of one element would follow other rules.
  if (!input.is_contiguous() && std::ranges::count(input.sizes().slice(1), 1)) return {};
  INTEL_EXT_RECORD("dropout");
  return Dropout::apply(input, 1 - probability);
}

std::optional<std::reference_wrapper<at::Tensor>> bernoulli(at::Tensor& out, double probability,
                                                            std::optional<at::Generator> given) {
  if (!is_readable(out, out.scalar_type()) || !(probability >= 0 && probability <= 1) ||
      (given && given->defined()) || !can_be_drawn(out)) {
    return {};
  }
  INTEL_EXT_RECORD("bernoulli");
  apply_mask(out, {}, draw_mask(out.numel(), probability), 1);
  return out;
}

}  // namespace intel_ext::overrides
