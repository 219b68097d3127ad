// The autograd node of a convolution or linear layer, and the cutting of an op into nodes.

#include "ops/autograd/functions.h"
#include "ops/autograd/layer_gradients.h"
#include "ops/autograd/node.h"
#include "ops/channel_sums.h"
#include "ops/cpu_ops.h"
#include "ops/layout.h"
#include "ops/route.h"
#include "ops/twins.h"

namespace intel_ext::ops {
namespace {

struct LayerCall {
  Layer layer;
  std::optional<Geometry> geometry;
  ConvolutionShape shape;
  bool column_major_input = false;  // of a linear layer, as its caller gave it
};

struct LayerState : NodeState {
  const Activation* activation;
  std::optional<ConvolutionShape> shape;  // of a convolution
  bool transposed;
  int64_t groups;
  at::DimVector input_sizes, weight_sizes;
  bool input_is_channels_first, before_is_channels_first;
  bool channels_last_weight, column_major_weight, column_major_input;
  Policy policy;
  bool on_kernels;
};

}  // namespace

// With a bias, `before`, and no activation or one that saves its result.
struct FusedLayer : torch::autograd::Function<FusedLayer> {
  enum Argument { kInput, kWeight, kBias, kBefore, kCall, kArguments };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const OptionalTensor& bias,
                            const OptionalTensor& before, const LayerCall* call) {
    const NodeScope scope;
    const at::AutoDispatchBelowADInplaceOrView below;
    keep_gradients_undefined(context);
    const auto& [layer, geometry, shape, column_major_input] = *call;
    at::Tensor out = geometry ? convolution_cpu(layer, *geometry) : linear_cpu(layer);

    LayerState& s = NodeState::make<LayerState>(context, {true, true, given(bias), given(before)});
    s.activation = &find_activation(kLinear, layer.epilogue.activation);
    if (geometry)
      std::tie(s.shape, s.transposed, s.groups) =
          std::tie(shape, geometry->transposed, geometry->groups);
    s.input_sizes = input.sizes();
    s.weight_sizes = weight.sizes();
    s.channels_last_weight = weight_is_channels_last(weight);
    s.column_major_weight = !geometry && !weight.is_contiguous() && weight.t().is_contiguous();
    s.column_major_input = column_major_input;
    s.input_is_channels_first =
        geometry && !looks_channels_last(weight) && !looks_channels_last(input);
    s.before_is_channels_first = geometry && before && before->is_contiguous();
    s.policy = layer.policy;
    s.on_kernels =
        (geometry ? convolution_route(layer, *geometry) : linear_route(layer)) == Route::ours;
    context->save_for_backward({weight.requires_grad() ? input : at::Tensor(),
                                input.requires_grad() ? weight : at::Tensor(),
                                s.activation->saves_result() ? out : at::Tensor()});
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    if (!gradients[0].defined()) return variable_list(kArguments);
    const NodeScope scope;
    const LayerState& s = NodeState::of<LayerState>(context);
    const auto wants = [&](Argument argument) { return s.wants(context, argument); };
    const variable_list saved = context->get_saved_variables();
    const at::Tensor &input = saved[0], &weight = saved[1], &result = saved[2];
    const bool first_order = is_first_order(gradients[0]);
    const bool may_overwrite = first_order && is_spare(gradients[0]);
    at::Tensor gradient = gradients[0];
    const int64_t channel_axis = s.shape ? 1 : gradient.dim() - 1;
    std::optional<at::AutoDispatchBelowADInplaceOrView> below;

    variable_list results(kArguments);
    if (first_order) {
      below.emplace();
      const at::Tensor dense = gradient = channels_innermost(gradient, channel_axis);
      cpu::TailGradient pass =
          gradient_pass(dense, dense.size(channel_axis), *s.activation, s.activation->defaults);
      at::Tensor dense_result;
      if (result.defined()) {
        dense_result = channels_innermost(result, channel_axis);
        if (!may_overwrite)
          gradient = empty_result(dense.sizes(), dense.strides(), dense.scalar_type());
        pass.saved = dense_result.const_data_ptr();
        pass.saved_result = true;
        pass.out = gradient.mutable_data_ptr();
      }
      if (wants(kBias)) {
        results[kBias] = run_and_sum(pass)[0].tensor();
      } else if (pass.out) {
        run(pass);
      }
    } else {
      gradient = pass_back_from_result(*s.activation, gradient, result);
      if (wants(kBias)) {
        results[kBias] =
            gradient.movedim(channel_axis, -1).reshape({-1, gradient.size(channel_axis)}).sum(0);
      }
    }
    // Whatever made a channels-first tensor gets its gradient so, as from stock.
    const auto laid_out = [&](const at::Tensor& t, bool channels_first) {
      return channels_first ? gradient_in_layout(t, false) : t;
    };
    if (wants(kBefore)) results[kBefore] = laid_out(gradient, s.before_is_channels_first);

    const LayerBackward b = {gradient.to(*s.policy.dtype),
                             wants(kWeight) ? input : at::Tensor(),
                             wants(kInput) ? weight : at::Tensor(),
                             s.input_sizes,
                             s.weight_sizes,
                             s.column_major_weight,
                             s.policy,
                             first_order && s.on_kernels};
    const LayerGradients found =
        s.shape ? convolution_gradients(b, *s.shape, s.transposed, s.groups) : linear_gradients(b);
    if (wants(kInput)) {
      // Other strides than stock's are no mere matter of speed: once viewed as a batch of one
      // image, a row-major gradient has strides that stock's batch norm misreads.
      results[kInput] = s.column_major_input
                            ? found.input.movedim(-1, 0).contiguous().movedim(0, -1)
                            : laid_out(found.input, s.input_is_channels_first);
    }
    if (wants(kWeight)) {
      results[kWeight] =
          s.shape ? gradient_in_layout(found.weight, s.channels_last_weight) : found.weight;
    }
    return results;
  }
};

namespace {

bool is_all_plain(const Layer& layer) {
  bool plain = true;
  layer.for_each_tensor([&](const char*, const at::Tensor& t) { plain = plain && is_plain(t); });
  return plain;
}

// In low precision the twin is cut up alike, so that a compiled model rounds where an eager one
// does.
bool has_nodes(const Layer& layer, at::SymIntArrayRef result) {
  const bool plain = layer.operands.input.is_cpu() && has_kernels(layer.compute_dtype()) &&
                     has_kernels(layer.result_dtype()) &&
                     (is_all_plain(layer) || layer.result_dtype() != at::kFloat);
  const auto is_fixed = [](const OptionalTensor& t) { return !given(t) || !t->requires_grad(); };
  return plain && is_fixed(layer.epilogue.norm_mean) && is_fixed(layer.epilogue.norm_var) &&
         residuals_fit(layer.epilogue, result);
}

at::Tensor in_nodes(const char* op, LayerCall call, int64_t channel_axis) {
  auto& [operands, head, policy] = call.layer;
  const bool channels_first = call.geometry && !result_is_channels_last(operands, *call.geometry);
  policy.out_dtype = call.layer.result_dtype();
  policy.dtype = call.layer.compute_dtype();
  // A packed copy would be stale after the next update.
  policy.prepack &= !operands.weight.requires_grad();
  call.column_major_input = !call.geometry && is_plain(operands.input) &&
                            !operands.input.is_contiguous() &&
                            operands.input.movedim(-1, 0).is_contiguous();
  operands.input = operands.input.to(*policy.dtype);
  // Stock saves this copy, and so lets the original be written to.
  if (!call.geometry && operands.input.dim() > 2) operands.input = operands.input.contiguous();
  if (head.activation == "none" && head.after_op == "add" && !given(head.before)) {
    std::swap(head.before, head.after);
  }

  const bool has_tail =
      given(head.norm_mean) || given(head.after) ||
      !(head.activation == "none" || find_activation(op, head.activation).saves_result());
  TailCall tail = {op, {}, false, channel_axis, channels_first, !is_all_plain(call.layer)};
  if (has_tail) {
    tail.epilogue = std::exchange(head, {});
    // The bias goes where the activation's gradient is made, if nothing lies between them.
    if (!given(tail.epilogue.norm_mean)) {
      given(tail.epilogue.before) ? std::swap(head.before, tail.epilogue.before)
                                  : std::swap(operands.bias, tail.epilogue.norm_bias);
    }
    if (call.geometry) call.geometry->channels_last = true;
  } else if (call.geometry) {
    call.geometry->channels_last = !channels_first;
  }
  const at::Tensor y =
      tail.as_twin
          ? (call.geometry ? convolution_twin(call.layer, *call.geometry) : linear_twin(call.layer))
          : FusedLayer::apply(operands.input, operands.weight, present(operands.bias),
                              present(head.before), &call);
  return has_tail ? tail_with_gradient(y, std::move(tail)) : y;
}

}  // namespace

at::Tensor linear_with_gradient(const Layer& layer) {
  const at::SymDimVector shape = linear_shape(layer.operands);
  check_layer(kLinear, layer, shape, shape.size() - 1);
  if (!has_nodes(layer, shape)) return linear_twin(layer);
  return in_nodes(kLinear, {layer, {}, {}}, shape.size() - 1);
}

at::Tensor convolution_with_gradient(const Layer& layer, const Geometry& geometry) {
  const ConvolutionShape shape = convolution_shape(layer.operands, geometry);
  check_layer(kConvolution, layer, shape.result, shape.channel_axis());
  if (!shape.batched || shape.leading != shape.trailing || !has_nodes(layer, shape.result)) {
    return convolution_twin(layer, geometry);
  }
  return in_nodes(kConvolution, {layer, geometry, shape}, 1);
}

}  // namespace intel_ext::ops
