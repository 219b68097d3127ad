// The backward pass through a quantized layer, to its input, bias and epilogue. The weight has
// none.

#include "ops/autograd/node.h"
#include "ops/quantized/call.h"
#include "ops/twins.h"

namespace intel_ext::ops {

// The layer without its bias. It saves no input, and no float weight.
struct QuantizedProduct : torch::autograd::Function<QuantizedProduct> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const QuantizedLayer* q) {
    const at::AutoDispatchBelowADInplaceOrView below;
    keep_gradients_undefined(context);
    const auto& [w, g] = std::tie(q->weight, q->geometry);
    context->save_for_backward(
        {w.levels, w.scale, w.zero.value_or(at::Tensor()), q->smoothing.value_or(at::Tensor())});
    context->saved_data = {{"shape", w.shape},          {"group_size", w.group_size},
                           {"groups", w.groups},        {"stride", g.stride},
                           {"padding", g.padding},      {"dilation", g.dilation},
                           {"sizes", input.sym_sizes()}};
    return quantized_layer(*q);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    if (!gradients[0].defined()) return variable_list(2);
    const NodeScope scope;
    const variable_list t = context->get_saved_variables();
    auto& data = context->saved_data;
    const auto list = [&](const char* name) { return data[name].toDimVector(); };
    const int64_t groups = data["groups"].toInt();
    at::Tensor weight =
        dequantize({t[0], t[1], t[2], list("shape"), data["group_size"].toInt(), groups});
    if (t[3].defined()) weight = weight.mul(t[3]);
    const at::Tensor gradient = gradients[0].to(at::kFloat);
    if (weight.dim() == 2) return {gradient.matmul(weight), at::Tensor()};

    const bool create_graph = at::GradMode::is_enabled();
    const at::AutoGradMode recording(true);
    const at::Tensor point =
        weight.new_zeros_symint(data["sizes"].toSymIntVector()).requires_grad_();
    const at::Tensor result =
        convolution_twin({{point, weight, {}}, {}, {}},
                         {list("stride"), list("padding"), list("dilation"), false, 0, groups});
    return {torch::autograd::grad({result}, {point}, {gradient}, {}, create_graph)[0],
            at::Tensor()};
  }
};

at::Tensor quantized_with_gradient(const QuantizedLayer& q) {
  QuantizedLayer bare = q;
  bare.bias = bare.before_grid = bare.out_grid = std::nullopt;
  bare.epilogue = {};
  bare.out_dtype = c10::promoteTypes(q.float_dtype(), at::kFloat);
  check_quantization(bare);
  const at::Tensor weight = stand_in_weight(q.weight.shape, at::kFloat);
  Layer rest = {{q.input, weight, q.bias}, q.epilogue, {at::kFloat, q.float_dtype()}};
  // An earlier layer that needed a gradient has left floats in place of the bytes.
  if (OptionalTensor& before = rest.epilogue.before;
      given(q.before_grid) && given(before) && !before->is_floating_point())
    before = off_grid(*before, *q.before_grid);
  at::Tensor y = QuantizedProduct::apply(q.input, &bare);
  const int64_t axes = q.weight.shape.size() - 2;
  if (given(q.bias)) {
    at::DimVector shape(axes + 1, 1);
    shape[0] = q.weight.shape[0];
    y = y.add(q.bias->view(shape));
  }
  y = normalize(y, rest.epilogue, axes);
  return axes ? finish_convolution(y, rest, q.geometry) : finish_linear(y, rest);
}

}  // namespace intel_ext::ops
