#include "ops/cpu_ops.h"

#include <ATen/ops/linear.h>

#include "cpu/table.h"
#include "ops/bound_epilogue.h"
#include "ops/host.h"
#include "ops/layout.h"
#include "ops/onednn.h"
#include "ops/packed_layer.h"
#include "ops/route.h"
#include "ops/transposed.h"
#include "ops/twins.h"
#include "runtime/memory.h"
#include "runtime/weight_cache.h"

namespace intel_ext::ops {
namespace {

void run_on_weight(const Layer& layer, const cpu::Convolution& c, const Tail& tail, Emitter& emit) {
  const at::Tensor& weight = layer.operands.weight;
  run_packed(
      c, tail, weight, layer.policy.prepack, [&](void* to) { pack_weight(c.filter, weight, to); },
      emit);
}

// Finishes another library's `sums` where they lie, if they have the result's dtype.
at::Tensor finish(const char* op, const Layer& layer, const at::Tensor& sums,
                  int64_t channel_axis) {
  const at::ScalarType dtype = layer.result_dtype();
  at::Tensor out =
      sums.scalar_type() == dtype ? sums : empty_result(sums.sizes(), sums.strides(), dtype);
  BoundEpilogue(op, layer, out, channel_axis).apply(sums);
  return out;
}

at::Tensor our_linear(const Layer& layer, const at::Tensor& rows, at::IntArrayRef sizes,
                      Emitter& emit) {
  const at::Tensor& weight = layer.operands.weight;
  const int64_t outputs = weight.size(0);
  const int64_t inputs = weight.size(1);
  const cpu::Dtype compute = dtype_of(layer.compute_dtype());
  at::Tensor out = emit.result(sizes, layer.result_dtype());
  const BoundEpilogue epilogue(kLinear, layer, out, out.dim() - 1, emit);

  if (packs_weight(layer)) {
    const cpu::Filter filter = {1, inputs, outputs, 1, compute};
    const cpu::Axis tokens = {rows.size(0), rows.size(0), 1, 1, 0, 1, rows.stride(0)};
    run_on_weight(layer, {rows.const_data_ptr(), dtype_of(rows), 1, 0, {}, tokens, filter, nullptr},
                  epilogue.get(), emit);
  } else {
    const at::Tensor plain = as_rows(weight, emit);
    emit.launch([linear = linear_in_place(layer, rows, plain), tail = epilogue.get()] {
      last_method() = kernels().linear(linear, tail.folded(), threads());
    });
  }
  return out;
}

void our_convolution(const at::Tensor& out, const Layer& layer, const at::Tensor& given_input,
                     const Geometry& geometry, const ConvolutionShape& shape, Emitter& emit,
                     const float* gate = nullptr) {
  const at::Tensor& weight = layer.operands.weight;
  const bool readable = given_input.stride(1) == 1 || given_input.size(1) == 1;
  const at::Tensor input = readable ? given_input : to_channels_last(given_input, emit);
  const BoundEpilogue epilogue(kConvolution, layer, out, 1, emit);
  Tail tail = epilogue.get();
  tail.epilogue.out.stride = out.stride(-1);
  if (geometry.transposed) {
    Policy policy = layer.policy;
    policy.dtype = layer.compute_dtype();
    return convolve_transposed({input, weight, out.sizes(), shape, geometry.groups, policy}, tail,
                               emit);
  }
  cpu::Convolution c = describe_convolution(input, weight.sizes(), out.sizes(), shape,
                                            geometry.groups, layer.compute_dtype());
  c.winograd = layer.policy.winograd;
  c.gate = gate;
  run_on_weight(layer, c, tail, emit);
}

Layer up_to_norm(const Layer& layer) {
  const Epilogue& e = layer.epilogue;
  Layer head = {layer.operands, {}, layer.policy};
  std::tie(head.epilogue.norm_mean, head.epilogue.norm_var, head.epilogue.norm_weight,
           head.epilogue.norm_bias, head.epilogue.norm_eps) =
      std::tie(e.norm_mean, e.norm_var, e.norm_weight, e.norm_bias, e.norm_eps);
  head.policy.out_dtype = layer.result_dtype();
  return head;
}

}  // namespace

bool packs_weight(const Layer& layer) {
  const at::Tensor& weight = layer.operands.weight;
  return packs_linear_weight(weight, layer.compute_dtype()) && layer.policy.prepack &&
         can_be_watched(weight);
}

cpu::Linear linear_in_place(const Layer& layer, const at::Tensor& rows, const at::Tensor& weight) {
  cpu::Linear linear = {rows_of(rows),  rows_of(weight), rows.size(0),
                        weight.size(1), weight.size(0),  dtype_of(layer.compute_dtype())};
  if (const auto scaling = integer_scaling(dtype_of(weight), linear.compute, false))
    linear.method = kernels().choose_for_linear(linear, *scaling);
  return linear;
}

std::optional<at::DimVector> sizes_on_our_kernel(const Layer& layer, const Geometry& geometry) {
  const ConvolutionShape shape = convolution_shape(layer.operands, geometry);
  check_layer(kConvolution, layer, shape.result, shape.channel_axis());
  const at::IntArrayRef sizes = c10::asIntArrayRefUnchecked(shape.result);
  if (!shape.batched || sizes.size() != 4 || sizes[1] < 2 || (sizes[2] < 2 && sizes[3] < 2) ||
      !residuals_fit(layer.epilogue, shape.result) || !has_kernels(kConvolution, layer) ||
      convolution_route(layer, geometry) != Route::ours ||
      !result_is_channels_last(layer.operands, geometry)) {
    return {};
  }
  return at::DimVector(sizes);
}

void convolve_into(const at::Tensor& out, const Layer& layer, const Geometry& geometry,
                   Emitter& emit, const float* gate) {
  our_convolution(out, layer, layer.operands.input, geometry,
                  convolution_shape(layer.operands, geometry), emit, gate);
}

at::Tensor linear_cpu(const Layer& layer, Emitter& emit) {
  const at::SymDimVector shape = linear_shape(layer.operands);
  check_layer(kLinear, layer, shape, shape.size() - 1);
  if (const bool fit = residuals_fit(layer.epilogue, shape); !fit || !has_kernels(kLinear, layer)) {
    emit.once();
    return fit ? linear_twin(layer) : finish_linear(linear_cpu(up_to_norm(layer)), layer);
  }
  const at::IntArrayRef sizes = c10::asIntArrayRefUnchecked(shape);
  const at::Tensor rows = as_rows(layer.operands.input, emit);
  const Route route = linear_route(layer);
  if (route == Route::ours) return our_linear(layer, rows, sizes, emit);
  emit.once();
  const at::ScalarType compute = layer.compute_dtype();
  const at::Tensor sums =
      route == Route::onednn
          ? onednn::linear(layer, rows)
          : at::linear(for_stock(rows, compute), for_stock(layer.operands.weight, compute));
  return finish(kLinear, layer, sums.contiguous().view(sizes), sizes.size() - 1);
}

at::Tensor convolution_cpu(const Layer& layer, const Geometry& geometry, Emitter& emit) {
  const ConvolutionShape shape = convolution_shape(layer.operands, geometry);
  check_layer(kConvolution, layer, shape.result, shape.channel_axis());
  if (const bool fit = residuals_fit(layer.epilogue, shape.result);
      !fit || !has_kernels(kConvolution, layer)) {
    emit.once();
    return fit ? convolution_twin(layer, geometry)
               : finish_convolution(convolution_cpu(up_to_norm(layer), geometry), layer, geometry);
  }
  const at::Tensor input = shape.batched ? layer.operands.input : layer.operands.input.unsqueeze(0);
  at::DimVector sizes(c10::asIntArrayRefUnchecked(shape.result));
  if (!shape.batched) sizes.insert(sizes.begin(), 1);

  at::Tensor out;
  if (const Route route = convolution_route(layer, geometry); route == Route::ours) {
    out = empty_channels_last(sizes, layer.result_dtype(), emit);
    our_convolution(out, layer, input, geometry, shape, emit);
  } else {
    emit.once();
    const at::ScalarType compute = layer.compute_dtype();
    const at::Tensor x = to_channels_last(input);
    const at::Tensor sums =
        route == Route::onednn
            ? onednn::convolution(layer, x, geometry.groups, shape)
            : stock_convolution(for_stock(x, compute), for_stock(layer.operands.weight, compute),
                                {}, geometry, shape);
    out = finish(kConvolution, layer, to_channels_last(sums), 1);
  }
  if (!result_is_channels_last(layer.operands, geometry)) out = to_channels_first(out, emit);
  return shape.batched ? out : out.squeeze(0);
}

}  // namespace intel_ext::ops
