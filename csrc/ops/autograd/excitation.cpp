// Squeeze-and-excite in training: the mean of each channels-last image, and the product of the
// images with a factor for each channel. Together their backward passes cross the images five
// times, where stock's cross them ten times.

#include <ATen/ops/adaptive_avg_pool2d.h>

#include "ops/autograd/node.h"
#include "ops/channel_sums.h"
#include "ops/checks.h"
#include "ops/layout.h"
#include "ops/table.h"

namespace intel_ext::ops {
namespace {

bool are_images(const at::Tensor& t) { return is_plain(t) && has_channels_last_strides(t); }

struct SqueezeState : NodeState {
  at::DimVector sizes;
};

}  // namespace

// Its gradient is expanded, which suits only an input that has another reader.
struct Squeeze : torch::autograd::Function<Squeeze> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            c10::function_ref<at::Tensor()> mean) {
    keep_gradients_undefined(context);
    NodeState::make<SqueezeState>(context, {true}).sizes = input.sizes();
    const at::AutoDispatchBelowADInplaceOrView no_view;
    return mean();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    if (!gradients[0].defined()) return variable_list(2);
    const at::DimVector& sizes = NodeState::of<SqueezeState>(context).sizes;
    return {gradients[0].div(sizes[2] * sizes[3]).reshape({sizes[0], sizes[1], 1, 1}).expand(sizes),
            {}};
  }
};

struct Excite : torch::autograd::Function<Excite> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& images,
                            const at::Tensor& factors, bool factors_first) {
    keep_gradients_undefined(context);
    context->save_for_backward({images, factors});
    return factors_first ? factors.mul(images) : images.mul(factors);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const at::Tensor& gradient = gradients[0];
    if (!gradient.defined()) return variable_list(3);
    const NodeScope scope;
    const variable_list saved = context->get_saved_variables();
    const at::Tensor &images = saved[0], &factors = saved[1];
    if (!is_first_order(gradient) || !are_images(gradient) || !are_images(images) ||
        images.scalar_type() != gradient.scalar_type())
      return {gradient.mul(factors), gradient.mul(images).sum({2, 3}, true), {}};

    INTEL_EXT_RECORD("gate_gradient");
    const int64_t batch = images.size(0), channels = images.size(1);
    const ChannelValues terms(factors.numel(), factors, 0), zeros(channels);
    const at::Tensor out =
        is_spare(gradient) ? gradient : empty_channels_last(images.sizes(), images.scalar_type());
    cpu::TailGradient pass =
        gradient_pass(gradient, channels, find_activation(kLinear, "none"), {});
    pass.pieces_per_term = (pass.shape.pieces + batch - 1) / batch;
    pass.shape.pieces = batch * pass.pieces_per_term;
    const at::Tensor sums =
        empty_result({batch, pass.pieces_per_term, 6, pass.shape.stride}, at::kFloat);
    pass.input = images.const_data_ptr();
    pass.mean = zeros.data();
    pass.terms[0] = terms.data();
    pass.out = out.mutable_data_ptr();
    pass.sums = sums.mutable_data_ptr<float>();
    run(pass);
    return {out, sums.select(2, 1).narrow(2, 0, channels).sum(1).view(factors.sizes()), {}};
  }
};

namespace {

OptionalTensor pool(Emitter&, const at::Tensor& input, at::IntArrayRef sizes) {
  if (!are_images(input) || sizes != at::IntArrayRef{1, 1}) return {};
  const auto stock = [&] { return at::adaptive_avg_pool2d(input, sizes); };
  return Squeeze::apply(input, stock);
}

OptionalTensor mean(Emitter&, const at::Tensor& input, at::OptionalIntArrayRef axes, bool keep_axes,
                    std::optional<at::ScalarType> dtype) {
  if (!are_images(input) || dtype || !axes ||
      (*axes != at::IntArrayRef{2, 3} && *axes != at::IntArrayRef{-2, -1}))
    return {};
  const auto stock = [&] { return input.mean(axes, keep_axes); };
  return Squeeze::apply(input, stock);
}

OptionalTensor mul(Emitter&, const at::Tensor& first, const at::Tensor& second) {
  const bool factors_first = !are_images(first);
  const at::Tensor &images = factors_first ? second : first,
                   &factors = factors_first ? first : second;
  if (!are_images(images) || !is_plain(factors) || factors.scalar_type() != images.scalar_type() ||
      factors.sizes() != at::IntArrayRef{images.size(0), images.size(1), 1, 1} ||
      !images.requires_grad() || !factors.requires_grad())
    return {};
  return Excite::apply(images, factors, factors_first);
}

const Row kExcitationRows[] = {{with_gradient("aten::adaptive_avg_pool2d"), pool},
                               {with_gradient("aten::mean.dim"), mean},
                               {with_gradient("aten::mul.Tensor"), mul}};

}  // namespace
}  // namespace intel_ext::ops
