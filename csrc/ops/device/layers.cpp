#include "ops/device/layers.h"

#include <ATen/ops/_addmm_activation.h>
#include <ATen/ops/linear.h>

#include "ops/device/devices.h"
#include "ops/host.h"
#include "ops/layout.h"
#include "ops/onednn.h"
#include "ops/twins.h"

namespace intel_ext::ops {
namespace {

DeviceRoute route_of(const Layer& layer, at::SymIntArrayRef result) {
  bool fits = has_kernels(layer.result_dtype());
  layer.for_each_tensor([&](const char*, const at::Tensor& t) { fits = fits && is_ordinary(t); });
  if (!fits || !residuals_fit(layer.epilogue, result)) return DeviceRoute::twin;
  return device_route(layer.operands.input, layer.compute_dtype());
}

OptionalTensor bias_of(const Layer& layer) {
  return given(layer.operands.bias) ? OptionalTensor(layer.operands.bias->to(stock_dtype(layer)))
                                    : std::nullopt;
}

bool has_only_an_activation(const Epilogue& e) {
  return !given(e.norm_mean) && !given(e.before) && !given(e.after);
}

// oneDNN's name and algorithm for the tail, if that is exact. Its ReLU and clamps turn NaN into 0.
std::optional<onednn::Activation> onednn_tail(const Layer& layer) {
  constexpr std::pair<std::string_view, onednn::Activation> kExact[] = {
      {"gelu", {"gelu", "none"}},
      {"gelu_tanh", {"gelu", "tanh"}},
      {"silu", {"swish", ""}},
      {"sigmoid", {"sigmoid", ""}},
      {"tanh", {"tanh", ""}}};
  if (!has_only_an_activation(layer.epilogue) || needs_gradient(layer)) return {};
  for (const auto& [name, tail] : kExact) {
    if (name == layer.epilogue.activation) return tail;
  }
  return {};
}

}  // namespace

at::Tensor linear_device(const Layer& layer) {
  const at::SymDimVector shape = linear_shape(layer.operands);
  check_layer(kLinear, layer, shape, shape.size() - 1);
  const DeviceRoute route = route_of(layer, shape);
  const auto fused = route == DeviceRoute::onednn ? onednn_tail(layer) : std::nullopt;
  // Without a tail, the twin is one call of the vendor's library, bias and all.
  const Epilogue& e = layer.epilogue;
  if (!fused &&
      (route != DeviceRoute::kernels || (has_only_an_activation(e) && e.activation == "none"))) {
    return linear_twin(layer);
  }
  const at::Tensor input = for_stock(layer.operands.input, layer.compute_dtype()),
                   weight = for_stock(layer.operands.weight, layer.compute_dtype());
  const auto rows = [&] { return input.reshape({-1, input.size(-1)}).contiguous(); };
  const auto shaped = [&](const at::Tensor& t) {
    return t.view_symint(shape).to(layer.result_dtype());
  };
  if (fused)
    return shaped(onednn::fused_linear(rows(), weight.contiguous(), bias_of(layer), *fused));
  // cuBLASLt's GELU is the tanh one. Nothing promises that its ReLU passes NaN.
  if (input.is_cuda() && e.activation == "gelu_tanh" && has_only_an_activation(e) &&
      given(layer.operands.bias) && !needs_gradient(layer)) {
    return shaped(at::_addmm_activation(*bias_of(layer), rows(), weight.t(), 1, 1, true));
  }
  return finish_on_device(kLinear, at::linear(input, weight).contiguous(), layer, shape.size() - 1);
}

// cuDNN's fused ReLU turns NaN into 0, and so is not used.
at::Tensor convolution_device(const Layer& layer, const Geometry& geometry) {
  const ConvolutionShape s = convolution_shape(layer.operands, geometry);
  check_layer(kConvolution, layer, s.result, s.channel_axis());
  const DeviceRoute route = s.batched ? route_of(layer, s.result) : DeviceRoute::twin;
  const bool is_usual = s.axes == 2 && !geometry.transposed && s.leading == s.trailing;
  const auto fused = route == DeviceRoute::onednn && is_usual ? onednn_tail(layer) : std::nullopt;
  const bool channels_last = result_is_channels_last(layer.operands, geometry);
  // Changing the layout there and back would cost more than the fused tail saves.
  if (!channels_last || s.axes == 1 || (!fused && route != DeviceRoute::kernels))
    return convolution_twin(layer, geometry);

  const at::ScalarType compute = layer.compute_dtype();
  const at::Tensor input = dense_along(for_stock(layer.operands.input, compute), 1);
  const at::Tensor weight =
      dense_along(with_own_gradient_layout(for_stock(layer.operands.weight, compute)), 1);
  if (fused) {
    return dense_along(
               onednn::fused_convolution(input, weight, bias_of(layer), geometry.groups, s, *fused),
               1)
        .to(layer.result_dtype());
  }
  const at::Tensor sums = dense_along(stock_convolution(input, weight, {}, geometry, s), 1);
  if (has_only_an_activation(layer.epilogue) && layer.epilogue.activation == "none" &&
      !given(layer.operands.bias)) {
    return sums.to(layer.result_dtype());
  }
  return finish_on_device(kConvolution, sums, layer, 1);
}

}  // namespace intel_ext::ops
