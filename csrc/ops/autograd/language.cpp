// The autograd nodes of RMSNorm and the rotary embedding.

#include "ops/language.h"

#include <ATen/ops/cat.h>

#include "ops/autograd/node.h"
#include "ops/autograd/row_norms.h"
#include "ops/table.h"

namespace intel_ext::ops {
namespace {

struct RmsNormState : NodeState {
  double epsilon;
};

}  // namespace

struct RmsNorm : torch::autograd::Function<RmsNorm> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, double epsilon) {
    const NodeScope scope;
    keep_gradients_undefined(context);
    NodeState::make<RmsNormState>(context, {true, true}).epsilon = epsilon;
    context->save_for_backward({input, weight});
    return rms_norm(Emitter::at_once(), {}, input, weight, epsilon);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    variable_list results(3);
    if (!gradients[0].defined()) return results;
    const NodeScope scope;
    const RmsNormState& s = NodeState::of<RmsNormState>(context);
    const variable_list saved = context->get_saved_variables();
    if (is_first_order(gradients[0])) {
      const NormGradients found = norm_gradients({gradients[0],
                                                  as_saved(saved[0], gradients[0].scalar_type()),
                                                  saved[1].numel(),
                                                  saved[1],
                                                  {},
                                                  {},
                                                  s.epsilon,
                                                  s.wants(context, 0),
                                                  s.wants(context, 1)});
      return {found.input, found.weight, {}};
    }
    differentiate_again(context, s, saved, gradients[0], results, [&](const variable_list& t) {
      const at::Tensor x = t[0].to(at::kFloat);
      return x.mul(x.square().mean(-1, true).add(s.epsilon).rsqrt())
          .mul(t[1])
          .to(t[0].scalar_type());
    });
    return results;
  }
};

// For angles that need no gradient.
struct Rotary : torch::autograd::Function<Rotary> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& cosines, const at::Tensor& sines) {
    const NodeScope scope;
    keep_gradients_undefined(context);
    context->save_for_backward({cosines, sines});
    return rotary(Emitter::at_once(), input, cosines, sines, /*passes_back=*/false);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const at::Tensor& gradient = gradients[0];
    if (!gradient.defined()) return variable_list(3);
    const NodeScope scope;
    const variable_list saved = context->get_saved_variables();
    const int64_t half = saved[0].size(3) / 2;
    if (is_first_order(gradient) && fits_rotary(gradient, saved[0], saved[1], half, half))
      return {
          rotary(Emitter::at_once(), gradient, saved[0], saved[1], /*passes_back=*/true), {}, {}};
    const auto halves = gradient.mul(saved[1]).chunk(2, -1);
    return {gradient.mul(saved[0]).add(at::cat({halves[1], halves[0].neg()}, -1)), {}, {}};
  }
};

namespace {

// In low precision stock saves a wider copy, and so lets the input be written to.
OptionalTensor record_rms_norm(Emitter&, const at::Tensor& input, const at::Tensor& weight,
                               double epsilon, at::ScalarType dtype) {
  if (!is_plain(input) || !is_plain(weight) || dtype != at::kFloat ||
      input.scalar_type() != dtype || !fits_rms_norm(input, weight))
    return {};
  return RmsNorm::apply(input, weight, epsilon);
}

OptionalTensor record_stock_rms_norm(Emitter& emit, const at::Tensor& input, at::IntArrayRef shape,
                                     const OptionalTensor& weight, std::optional<double> epsilon) {
  if (!given(weight) || shape != weight->sizes()) return {};
  return record_rms_norm(emit, input, *weight,
                         epsilon.value_or(std::numeric_limits<float>::epsilon()), at::kFloat);
}

OptionalTensor record_rotary(Emitter&, const at::Tensor& input, const at::Tensor& cosines,
                             const at::Tensor& sines, std::optional<int64_t> low_end,
                             std::optional<int64_t> high_start) {
  if (!is_plain(input) || !is_plain(cosines) || !is_plain(sines) || cosines.requires_grad() ||
      sines.requires_grad() || !fits_rotary(input, cosines, sines, low_end, high_start))
    return {};
  return Rotary::apply(input, cosines, sines);
}

const Row kGradientRows[] = {{with_gradient("program::rms_norm"), record_rms_norm},
                             {with_gradient("aten::rms_norm"), record_stock_rms_norm},
                             {with_gradient("program::rotary"), record_rotary}};

}  // namespace
}  // namespace intel_ext::ops
