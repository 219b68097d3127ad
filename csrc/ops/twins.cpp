#include "ops/twins.h"

#include <ATen/ops/batch_norm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/linear.h>

#include "ops/activations.h"
#include "ops/layout.h"
#include "ops/onednn.h"

namespace intel_ext::ops {
namespace {

OptionalTensor cast(const OptionalTensor& tensor, at::ScalarType dtype) {
  return given(tensor) ? OptionalTensor(tensor->to(dtype)) : std::nullopt;
}

Operands rounded_operands(const Layer& layer) {
  const at::ScalarType compute = layer.compute_dtype();
  const auto& [input, weight, bias] = layer.operands;
  return {for_stock(input, compute), for_stock(weight, compute), cast(bias, stock_dtype(layer))};
}

}  // namespace

at::Tensor normalize(const at::Tensor& y, const Epilogue& e, int64_t axes_after_channels) {
  if (!given(e.norm_mean)) return y;
  if (y.dim() != axes_after_channels + 2) {
    const at::Tensor batch = y.unsqueeze(0).flatten(0, -2 - axes_after_channels);
    return normalize(batch, e, axes_after_channels).reshape_symint(y.sym_sizes());
  }
  const at::ScalarType dtype = y.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  return at::batch_norm(y, cast(e.norm_weight, dtype), cast(e.norm_bias, dtype),
                        cast(e.norm_mean, dtype), cast(e.norm_var, dtype), /*training=*/false,
                        /*momentum=*/0, e.norm_eps, at::globalContext().userEnabledCuDNN());
}

at::Tensor finish_tail(const char* op, at::Tensor y, const Layer& layer,
                       int64_t axes_after_channels) {
  const Epilogue& e = layer.epilogue;
  if (given(e.before)) y = y.add(*e.before);
  at::Tensor slope;
  if (given(e.slope)) {
    at::DimVector shape(axes_after_channels + 1, 1);
    shape[0] = -1;
    slope = e.slope->to(y.scalar_type()).reshape(shape);
  }
  const Activation& activation = find_activation(op, e.activation);
  y = activation.twin(y, activation.with(e.activation_args), slope);
  if (given(e.after)) y = e.after_op == "mul" ? y.mul(*e.after) : y.add(*e.after);
  return y.to(layer.result_dtype());
}

at::ScalarType stock_dtype(const Layer& layer) {
  return stock_dtype(layer.operands.input, layer.compute_dtype());
}

at::ScalarType stock_dtype(const at::Tensor& input, at::ScalarType compute) {
  const bool crawls =
      input.is_cpu() && c10::isReducedFloatingType(compute) && !onednn::computes_natively(compute);
  return crawls ? at::kFloat : compute;
}

at::Tensor stock_convolution(const at::Tensor& input, const at::Tensor& weight,
                             const OptionalTensor& bias, const Geometry& g,
                             const ConvolutionShape& s) {
  const auto convolve = [&](const at::Tensor& x, at::IntArrayRef padding) {
    return at::convolution(x, weight, bias, s.stride, padding, s.dilation, g.transposed,
                           s.output_padding, g.groups);
  };
  if (s.leading == s.trailing) return convolve(input, s.leading);
  at::DimVector sides;
  for (int64_t axis = s.axes - 1; axis >= 0; --axis)
    sides.append({s.leading[axis], s.trailing[axis]});
  return convolve(at::constant_pad_nd(input, sides), at::DimVector(s.axes, 0));
}

at::Tensor linear_twin(const Layer& layer) {
  const at::SymDimVector shape = linear_shape(layer.operands);
  check_layer(kLinear, layer, shape, shape.size() - 1);
  const auto [input, weight, bias] = rounded_operands(layer);
  return finish_linear(normalize(at::linear(input, weight, bias), layer.epilogue, 0), layer);
}

at::Tensor convolution_twin(const Layer& layer, const Geometry& geometry) {
  const ConvolutionShape shape = convolution_shape(layer.operands, geometry);
  check_layer(kConvolution, layer, shape.result, shape.channel_axis());
  const auto [input, weight, bias] = rounded_operands(layer);
  at::Tensor x = shape.batched ? input : input.unsqueeze(0);
  if (geometry.channels_last && shape.axes == 2 && !x.is_cpu())
    x = x.contiguous(at::MemoryFormat::ChannelsLast);
  const at::Tensor y =
      stock_convolution(x, with_own_gradient_layout(weight), bias, geometry, shape);
  const at::Tensor normalized = normalize(y, layer.epilogue, shape.axes);
  return finish_convolution(shape.batched ? normalized : normalized.squeeze(0), layer, geometry);
}

at::Tensor finish_linear(at::Tensor y, const Layer& layer) {
  return finish_tail(kLinear, std::move(y), layer, 0).contiguous();
}

at::Tensor finish_convolution(at::Tensor y, const Layer& layer, const Geometry& geometry) {
  const int64_t axes = layer.operands.weight.dim() - 2;
  const at::Tensor result = finish_tail(kConvolution, std::move(y), layer, axes);
  if (!result_is_channels_last(layer.operands, geometry)) return result.contiguous();
  if (axes > 1 && result.dim() == axes + 2) {
    return result.contiguous(axes == 2 ? at::MemoryFormat::ChannelsLast
                                       : at::MemoryFormat::ChannelsLast3d);
  }
  return result.movedim(-1 - axes, -1).contiguous().movedim(-1, -1 - axes);
}

}  // namespace intel_ext::ops
