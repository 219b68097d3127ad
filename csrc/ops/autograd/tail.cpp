// The autograd node of a norm, residuals and an activation.

#include <ATen/ops/batch_norm.h>
#include <ATen/ops/zeros.h>
#include <c10/util/strides.h>

#include "cpu/table.h"
#include "ops/autograd/functions.h"
#include "ops/autograd/layer_gradients.h"
#include "ops/autograd/node.h"
#include "ops/bound_epilogue.h"
#include "ops/channel_sums.h"
#include "ops/layout.h"
#include "ops/twins.h"

namespace intel_ext::ops {
namespace {

enum Argument { kInput, kWeight, kBias, kBefore, kSlope, kAfter, kCall, kArguments };
// An activation that follows `before` is differentiated from the result.
enum Saved { kSavedInput, kSavedResult, kSavedFactor };

struct TailState : NodeState {
  const char* op;
  const Activation* activation;
  ActivationArgs args;
  int64_t channel_axis;
  bool has_norm;
  bool batch_statistics;
  double eps;
  bool before_is_channels_first;
  bool after_is_channels_first;
  // As they were in the forward pass. Stock needs no bias here, and so lets it be written to.
  ChannelValues mean, variance, scale, shift, slopes;
  OptionalTensor weight, bias, slope;
};

at::Tensor empty_like(const at::Tensor& t) {
  return empty_result(t.sizes(), t.strides(), t.scalar_type());
}

variable_list kernel_gradients(AutogradContext* context, const TailState& s,
                               const variable_list& saved, const at::Tensor& given_gradient) {
  const auto wants = [&](Argument argument) { return s.wants(context, argument); };
  const auto dense = [&](const at::Tensor& t) {
    return t.defined() ? channels_innermost(t, s.channel_axis) : t;
  };
  const auto pointer = [](const at::Tensor& t) {
    return t.defined() ? t.const_data_ptr() : nullptr;
  };
  const bool was_spare =
      is_spare(given_gradient) && (!wants(kAfter) || saved[kSavedFactor].defined());
  const at::Tensor gradient = dense(given_gradient), input = dense(saved[kSavedInput]),
                   result = dense(saved[kSavedResult]), factor = dense(saved[kSavedFactor]);
  const int64_t channels = gradient.size(s.channel_axis);
  const bool activates = s.activation->kernel != cpu::Activation::none || factor.defined();

  cpu::TailGradient pass = gradient_pass(gradient, channels, *s.activation, s.args);
  pass.saved_result = result.defined();
  pass.saved = result.defined() ? pointer(result) : activates ? pointer(input) : nullptr;
  pass.scale = s.scale.data();
  pass.shift = s.shift.data();
  pass.slope = s.slopes.data();
  pass.factor = pointer(factor);
  pass.input = s.has_norm ? pointer(input) : nullptr;
  pass.mean = s.mean.data();

  variable_list results(kArguments);
  bool may_overwrite = was_spare || !gradient.is_same(given_gradient);
  const auto written = [&](at::Tensor& to) {
    return (to = may_overwrite ? gradient : empty_like(gradient)).mutable_data_ptr();
  };
  if (wants(kAfter) && factor.defined()) {
    pass.factor_gradient = (results[kAfter] = empty_like(gradient)).mutable_data_ptr();
  } else if (wants(kAfter)) {
    results[kAfter] = given_gradient;
  }
  // The gradient of the activation's input is written out where something takes it as it is, or
  // where that spares the second pass an exponential.
  at::Tensor inner = activates ? at::Tensor() : gradient;
  const bool saves_work = may_overwrite && s.batch_statistics &&
                          gradient.scalar_type() == at::kFloat &&
                          s.activation->kernel != cpu::Activation::clamp;
  if (activates && (wants(kBefore) || !s.has_norm || saves_work)) pass.out = written(inner);
  may_overwrite &= !wants(kBefore);
  if (s.has_norm && !s.batch_statistics && wants(kInput) && !pass.out) {
    pass.terms[0] = s.scale.data();
    pass.out = written(results[kInput]);
  }
  auto [sums, products, slope_sums] = run_and_sum(pass);

  ChannelValues centred_term(channels), mean_gradient(channels);
  for (int64_t c = 0; s.has_norm && c < channels; ++c) {
    const double inverse = 1 / std::sqrt(s.variance[c] + s.eps);
    const double share = -double(s.scale[c]) / pass.shape.rows;
    centred_term[c] = share * inverse * inverse * products[c];
    mean_gradient[c] = double(sums[c]) / pass.shape.rows;
    products[c] *= inverse;
  }
  if (!s.has_norm) {
    results[kInput] = inner;
  } else if (wants(kInput) && !results[kInput].defined()) {
    if (inner.defined())
      pass = {.shape = pass.shape, .gradient = pointer(inner), .mean = pass.mean};
    pass.input = s.batch_statistics ? pointer(input) : nullptr;
    pass.factor_gradient = nullptr;
    pass.terms[0] = s.scale.data();
    pass.terms[1] = s.batch_statistics ? centred_term.data() : nullptr;
    pass.terms[2] = mean_gradient.data();
    pass.out = written(results[kInput]);
    run(pass);
  }

  if (wants(kWeight)) results[kWeight] = products.tensor();
  if (wants(kBias)) results[kBias] = sums.tensor();
  if (wants(kSlope)) results[kSlope] = slope_sums.tensor();
  if (wants(kBefore)) results[kBefore] = inner;
  return results;
}

// By running the twin again.
variable_list twin_gradients(AutogradContext* context, const TailState& s,
                             const variable_list& saved, at::Tensor gradient) {
  variable_list results(kArguments);
  const bool multiplies = saved[kSavedFactor].defined();
  if (s.is_given[kAfter] && !multiplies) results[kAfter] = gradient;
  if (s.is_given[kBefore]) {
    results[kBefore] = gradient =
        pass_back_from_result(*s.activation, gradient, saved[kSavedResult]);
  }

  const auto kept = [](const OptionalTensor& t) { return t.value_or(at::Tensor()); };
  // Where the input was not saved, the result is linear in it.
  const at::Tensor input = saved[kSavedInput].defined()
                               ? saved[kSavedInput]
                               : at::zeros(gradient.sizes(), gradient.options());
  differentiate_again(
      context, s, {input, kept(s.weight), kept(s.bias), {}, kept(s.slope), saved[kSavedFactor]},
      gradient, results, [&](const variable_list& arguments) {
        const auto as_float = [](const at::Tensor& t) {
          return t.defined() ? t.to(at::kFloat) : t;
        };
        at::Tensor y = as_float(arguments[kInput]).movedim(s.channel_axis, -1);
        if (s.has_norm) {
          const auto fixed = [&](const ChannelValues& values) {
            return s.batch_statistics ? at::Tensor() : values.tensor();
          };
          y = at::batch_norm(y.reshape({-1, y.size(-1)}), as_float(arguments[kWeight]),
                             as_float(arguments[kBias]), fixed(s.mean), fixed(s.variance),
                             s.batch_statistics, 0, s.eps, false)
                  .view(y.sizes());
        } else if (s.bias) {
          y = y.add(arguments[kBias]);
        }
        // A copy, since an activation's twin may overwrite it.
        y = y.movedim(-1, s.channel_axis).clone();
        Layer layer = {{}, {}, {at::kFloat, gradient.scalar_type()}};
        if (!s.is_given[kBefore]) {
          layer.epilogue.activation = s.activation->name;
          layer.epilogue.activation_args = at::ArrayRef<double>(s.args.data(), s.activation->arity);
        }
        layer.epilogue.slope = arguments[kSlope];
        layer.epilogue.after = arguments[kAfter];
        layer.epilogue.after_op = "mul";
        return finish_tail(s.op, y, layer, y.dim() - 1 - s.channel_axis);
      });
  return results;
}

// Like the kernel, it rounds only its result. The norm has running statistics.
at::Tensor tail_twin(const at::Tensor& input, const TailCall& call) {
  const Epilogue& e = call.epilogue;
  const auto wide = [](const OptionalTensor& t) { return t->to(at::kFloat); };
  at::Tensor y = wide(input).movedim(call.channel_axis, -1);
  if (given(e.norm_mean))
    y = y.sub(wide(e.norm_mean)).mul(wide(e.norm_var).add(e.norm_eps).rsqrt());
  if (given(e.norm_weight)) y = y.mul(wide(e.norm_weight));
  if (given(e.norm_bias)) y = y.add(wide(e.norm_bias));
  y = finish_tail(call.op, y.movedim(-1, call.channel_axis), {{}, e, {{}, input.scalar_type()}},
                  input.dim() - 1 - call.channel_axis);
  return call.channels_first ? y.contiguous() : y;
}

}  // namespace

struct FusedTail : torch::autograd::Function<FusedTail> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const OptionalTensor& weight, const OptionalTensor& bias,
                            const OptionalTensor& before, const OptionalTensor& slope,
                            const OptionalTensor& after, const TailCall* call) {
    const NodeScope scope;
    const at::AutoDispatchBelowADInplaceOrView below;
    keep_gradients_undefined(context);
    const Epilogue& e = call->epilogue;
    Layer layer = {{}, e, {}};
    if (!given(e.norm_mean)) std::swap(layer.operands.bias, layer.epilogue.norm_bias);
    at::Tensor out = empty_like(input);
    BoundEpilogue(call->op, layer, out, call->channel_axis).apply(input);
    if (call->channels_first) out = to_channels_first(out);

    TailState& s = NodeState::make<TailState>(
        context, {true, given(weight), given(bias), given(before), given(slope), given(after)});
    s.op = call->op;
    s.activation = &find_activation(call->op, e.activation);
    s.args = s.activation->with(e.activation_args);
    s.channel_axis = call->channel_axis;
    s.has_norm = given(e.norm_mean);
    s.batch_statistics = call->batch_statistics;
    s.eps = e.norm_eps;
    s.before_is_channels_first = before && before->is_contiguous() && !input.is_contiguous();
    s.after_is_channels_first = after && after->is_contiguous() && !input.is_contiguous();
    std::tie(s.weight, s.bias, s.slope) = std::tie(weight, bias, slope);

    const int64_t channels = input.size(s.channel_axis);
    s.scale = {channels, weight, 1};
    s.shift = {channels, bias, 0};
    if (slope) s.slopes = {channels, slope, 0};
    if (s.has_norm) {
      s.mean = {channels, e.norm_mean, 0};
      s.variance = {channels, e.norm_var, 0};
      const ChannelValues gain = s.scale, offset = std::exchange(s.shift, ChannelValues(channels));
      kernels().fold_norm(
          {s.mean.data(), s.variance.data(), gain.data(), offset.data(), static_cast<float>(s.eps)},
          channels, s.scale.data(), s.shift.data());
    }

    const bool activates = s.activation->kernel != cpu::Activation::none;
    const bool multiplies = after && e.after_op == "mul";
    const auto keep = [](bool needed, const OptionalTensor& t) {
      return needed ? *t : at::Tensor();
    };
    const bool norm_reads =
        s.has_norm && (s.batch_statistics || (weight && weight->requires_grad()));
    context->save_for_backward(
        {keep(norm_reads || multiplies || (activates && !before), input),
         keep(activates && before, out), keep(multiplies, after),
         // Only so that autograd refuses a pass after they were written to, as in stock.
         keep(weight.has_value(), weight), keep(slope.has_value(), slope)});
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    variable_list results(kArguments);
    if (!gradients[0].defined()) return results;
    const NodeScope scope;
    const TailState& s = NodeState::of<TailState>(context);
    const variable_list saved = context->get_saved_variables();
    results = is_first_order(gradients[0]) ? kernel_gradients(context, s, saved, gradients[0])
                                           : twin_gradients(context, s, saved, gradients[0]);
    if (s.before_is_channels_first && s.wants(context, kBefore))
      results[kBefore] = gradient_in_layout(results[kBefore], false);
    if (s.after_is_channels_first && s.wants(context, kAfter))
      results[kAfter] = gradient_in_layout(results[kAfter], false);
    return results;
  }
};

struct ChannelsFirst : torch::autograd::Function<ChannelsFirst> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input) {
    const NodeScope scope;
    keep_gradients_undefined(context);
    return to_channels_first(input);
  }
  static variable_list backward(AutogradContext*, const variable_list& gradients) {
    return gradients;
  }
};

at::Tensor tail_with_gradient(const at::Tensor& input, TailCall call) {
  Epilogue& e = call.epilogue;
  const Activation& activation = find_activation(call.op, e.activation);
  const bool multiplies = given(e.after) && e.after_op == "mul";
  const bool is_linear = activation.kernel == cpu::Activation::none && !multiplies;
  if (given(e.before) && !is_linear && (given(e.after) || !activation.saves_result())) {
    // The sum is then a tensor of its own, which is saved in place of `before`, as in stock.
    const Epilogue first = {e.norm_mean, e.norm_var, e.norm_weight, e.norm_bias,
                            e.norm_eps,  e.before,   "none",        {},
                            {},          {}};
    const at::Tensor sum = tail_with_gradient(
        input, {call.op, first, call.batch_statistics, call.channel_axis, false, call.as_twin});
    e.norm_mean = e.norm_var = e.norm_weight = e.norm_bias = e.before = {};
    call.batch_statistics = false;
    return tail_with_gradient(sum, call);
  }
  if (call.as_twin) return tail_twin(input, call);
  if (multiplies) {
    e.after = e.after->to(input.scalar_type());
    if (e.after->sizes() != input.sizes()) e.after = e.after->expand(input.sizes());
  }
  return FusedTail::apply(input, present(e.norm_weight), present(e.norm_bias), present(e.before),
                          present(e.slope), present(e.after), &call);
}

at::Tensor channels_first_with_gradient(const at::Tensor& input) {
  if (!input.is_contiguous()) return ChannelsFirst::apply(input);
  // With one pixel or one channel, only the strides differ.
  const bool is_right = input.strides().equals(c10::contiguous_strides(input.sizes()));
  return is_right ? input : input.clone(at::MemoryFormat::Contiguous);
}

}  // namespace intel_ext::ops
