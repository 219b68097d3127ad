// An epilogue on a device's kernels, and its autograd node.

#include "ops/autograd/layer_gradients.h"
#include "ops/autograd/node.h"
#include "ops/device/devices.h"
#include "ops/device/layers.h"
#include "ops/twins.h"

namespace intel_ext::ops {
namespace {

// Enough to fill any GPU twice over.
constexpr int64_t kThreads = 1 << 19;

// Keeps the dense copies of a kernel's operands until it has been queued.
class TailOperands {
 public:
  TailOperands(const at::Tensor& like, int64_t channel_axis)
      : sizes_(like.sizes()), axis_(channel_axis) {}

  cuda::Values whole(const OptionalTensor& t) {
    if (!given(t)) return {};
    return values_of(
        kept_.emplace_back(dense_along(t->sizes() == sizes_ ? *t : t->expand(sizes_), axis_)));
  }

  // Each thread takes at least `rows_each`, to pay for what it does once.
  cuda::Epilogue describe(const char* op, const Layer& layer, const at::Tensor& sums,
                          const at::Tensor& out, int64_t rows_each) {
    const Epilogue& e = layer.epilogue;
    const Activation& activation = find_activation(op, e.activation);
    const ActivationArgs args = activation.with(e.activation_args);
    const auto row = [&](const OptionalTensor& t) {
      return given(t) ? values_of(kept_.emplace_back(t->contiguous())) : cuda::Values{};
    };
    const int64_t columns = sizes_[axis_], rows = out.numel() / columns;
    const int64_t sweep =
        std::max<int64_t>(1, std::min(rows / rows_each, kThreads * cuda::kPack / columns));
    cuda::Epilogue k = {rows,
                        columns,
                        sweep,
                        false,
                        whole(sums),
                        whole(e.before),
                        whole(e.after),
                        values_of(out),
                        row(layer.operands.bias),
                        row(e.norm_mean),
                        row(e.norm_var),
                        row(e.norm_weight),
                        row(e.norm_bias),
                        row(e.slope),
                        float(e.norm_eps),
                        given(e.slope) && e.slope->numel() == 1,
                        given(e.after) && e.after_op == "mul",
                        activation.kernel,
                        float(args[0]),
                        float(args[1])};
    k.packed = can_pack(columns, {k.sums, k.before, k.after, k.out});
    return k;
  }

 private:
  at::IntArrayRef sizes_;
  int64_t axis_;
  c10::SmallVector<at::Tensor, 10> kept_;
};

at::Tensor empty_as(const at::Tensor& dense, at::ScalarType dtype) {
  return dense.new_empty_strided(dense.sizes(), dense.strides(), dense.options().dtype(dtype));
}

at::Tensor run_tail(const char* op, const at::Tensor& sums, const Layer& layer,
                    int64_t channel_axis) {
  at::Tensor out = empty_as(sums, layer.result_dtype());
  TailOperands operands(sums, channel_axis);
  launch_on_device(operands.describe(op, layer, sums, out, 2), sums);
  return out;
}

struct DeviceTailState : NodeState {
  const char* op;
  const Activation* activation;
  ActivationArgs args;
  int64_t channel_axis;
  bool from_result;
  at::ScalarType dtype;  // of the input
  OptionalTensor shift;
};

}  // namespace

// activation(scale * input + shift), then `after`; or, with no activation, plus `after` alone.
struct DeviceTail : torch::autograd::Function<DeviceTail> {
  enum Argument { kInput, kScale, kShift, kSlope, kAfter };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const OptionalTensor& scale, const OptionalTensor& shift,
                            const OptionalTensor& slope, const OptionalTensor& after,
                            const Layer* layer, const char* op, int64_t channel_axis) {
    keep_gradients_undefined(context);
    const Epilogue& e = layer->epilogue;
    at::Tensor out = run_tail(op, input, *layer, channel_axis);
    auto& s = NodeState::make<DeviceTailState>(
        context, {true, given(scale), given(shift), given(slope), given(after)});
    s.op = op;
    s.activation = &find_activation(op, e.activation);
    s.args = s.activation->with(e.activation_args);
    s.channel_axis = channel_axis;
    s.from_result = s.activation->saves_result() && !scale && !after;
    s.dtype = input.scalar_type();
    s.shift = shift;
    const bool multiplies = after && e.after_op == "mul";
    const bool reads = scale || multiplies || e.activation != "none";
    context->save_for_backward({s.from_result ? out
                                : reads       ? input
                                              : at::Tensor(),
                                scale.value_or(at::Tensor()),
                                {},
                                slope.value_or(at::Tensor()),
                                multiplies ? *after : at::Tensor()});
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    variable_list results(8);
    if (!gradients[0].defined()) return results;
    const NodeScope scope;
    const auto& s = NodeState::of<DeviceTailState>(context);
    variable_list saved = context->get_saved_variables();
    saved[kShift] = s.shift.value_or(at::Tensor());
    if (s.is_given[kAfter] && !saved[kAfter].defined()) results[kAfter] = gradients[0];
    const bool first_order = !at::GradMode::is_enabled() && is_ordinary(gradients[0]);
    (first_order ? on_kernels : on_twin)(context, s, saved, gradients[0], results);
    return results;
  }

  static Layer layer_of(const DeviceTailState& s, const variable_list& t) {
    const at::ArrayRef<double> args(s.args.data(), s.activation->arity);
    return {{},
            {{},
             {},
             t[kScale],
             t[kShift],
             0,
             {},
             s.activation->name,
             args,
             t[kSlope],
             t[kAfter],
             "mul"},
            {at::kFloat, {}}};
  }

  static void on_kernels(AutogradContext* context, const DeviceTailState& s, variable_list& saved,
                         const at::Tensor& given_gradient, variable_list& results) {
    const at::Tensor gradient = dense_along(given_gradient, s.channel_axis);
    TailOperands operands(gradient, s.channel_axis);
    results[kInput] = empty_as(gradient, s.dtype);
    cuda::EpilogueGradient g = {
        operands.describe(s.op, layer_of(s, saved), saved[kInput], results[kInput], 32),
        s.from_result,
        values_of(gradient),
        {},
        nullptr};
    std::tie(g.forward.alpha, g.forward.beta) = s.activation->for_gradient(s.args);
    if (saved[kAfter].defined() && s.wants(context, kAfter)) {
      g.after_gradient =
          values_of(results[kAfter] = empty_as(gradient, saved[kAfter].scalar_type()));
    }
    g.forward.packed &= can_pack(g.forward.columns, {g.gradient, g.after_gradient});
    const at::Tensor totals = gradient.new_empty({g.forward.sweep, 3, g.forward.columns},
                                                 gradient.options().dtype(at::kFloat));
    const bool sums =
        s.wants(context, kScale) || s.wants(context, kShift) || s.wants(context, kSlope);
    if (sums) g.totals = totals.mutable_data_ptr<float>();
    launch_on_device(g, gradient);
    if (!sums) return;
    const at::Tensor rows = totals.sum(0);
    for (const auto& [argument, row] : {std::pair{kShift, 0}, {kScale, 1}, {kSlope, 2}}) {
      if (s.wants(context, argument)) results[argument] = rows[row];
    }
  }

  static void on_twin(AutogradContext* context, const DeviceTailState& s, variable_list& saved,
                      const at::Tensor& gradient, variable_list& results) {
    if (s.from_result || !saved[kInput].defined()) {
      results[kInput] = pass_back_from_result(*s.activation, gradient, saved[kInput]);
      if (s.is_given[kShift])
        results[kShift] = results[kInput]
                              .movedim(s.channel_axis, -1)
                              .reshape({-1, gradient.size(s.channel_axis)})
                              .sum(0);
      return;
    }
    differentiate_again(context, s, saved, gradient, results, [&](const variable_list& t) {
      at::Tensor y = t[kInput].to(at::kFloat).movedim(s.channel_axis, -1);
      y = t[kScale].defined() ? y.mul(t[kScale]) : y.clone();
      if (t[kShift].defined()) y = y.add(t[kShift]);
      return finish_tail(s.op, y.movedim(-1, s.channel_axis), layer_of(s, t),
                         y.dim() - 1 - s.channel_axis)
          .to(gradient.scalar_type());
    });
  }
};

at::Tensor finish_on_device(const char* op, const at::Tensor& sums, const Layer& layer,
                            int64_t channel_axis) {
  if (!needs_gradient(layer)) return run_tail(op, sums, layer, channel_axis);

  // Autograd follows the folding of the norm, on a vector for each channel.
  const Epilogue& e = layer.epilogue;
  const auto wide = [](const OptionalTensor& t) { return t->to(at::kFloat); };
  OptionalTensor scale, shift = present(layer.operands.bias);
  if (given(e.norm_mean)) {
    scale = wide(e.norm_var).add(e.norm_eps).rsqrt();
    if (given(e.norm_weight)) scale = scale->mul(wide(e.norm_weight));
    shift = (shift ? wide(shift).sub(wide(e.norm_mean)) : wide(e.norm_mean).neg()).mul(*scale);
    if (given(e.norm_bias)) shift = shift->add(wide(e.norm_bias));
  }
  Layer part = {{}, {}, {{}, layer.result_dtype()}};
  Epilogue& p = part.epilogue;
  const auto apply = [&](const at::Tensor& input) {
    p.norm_weight = std::exchange(scale, {});
    p.norm_bias = std::exchange(shift, {});
    return DeviceTail::apply(input, p.norm_weight, p.norm_bias, present(p.slope), present(p.after),
                             &part, op, channel_axis);
  };
  at::Tensor y = sums;
  if (given(e.before)) {
    p.after = e.before;
    y = apply(y);
    if (e.activation == "none" && !given(e.after)) return y;
  }
  std::tie(p.activation, p.activation_args, p.slope, p.after, p.after_op) =
      std::tie(e.activation, e.activation_args, e.slope, e.after, e.after_op);
  return apply(y);
}

}  // namespace intel_ext::ops
