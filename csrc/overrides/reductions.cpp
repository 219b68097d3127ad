// LayerNorm, and pooling and gating in channels-last.

#include <ATen/native/Pool.h>

#include "cpu/table.h"
#include "ops/checks.h"
#include "ops/layout.h"
#include "overrides/kernels.h"

namespace intel_ext::overrides {
namespace {

bool is_channels_last_image(const at::Tensor& t) {
  return is_readable(t, t.scalar_type()) && t.dim() == 4 && !t.is_contiguous() &&
         ops::is_dense_channels_last(t) && ops::looks_channels_last(t);
}

void pool(decltype(ops::Pool::kernel) kernel, const at::Tensor& input, const at::Tensor& out,
          cpu::Axis height, cpu::Axis width, const void* factors = nullptr) {
  ops::launch({ops::Pool{kernel,
                         {input.const_data_ptr(), out.mutable_data_ptr(), ops::dtype_of(input),
                          input.size(0), input.size(1), height, width, factors}}});
}

}  // namespace

std::optional<Triple> layer_norm(const at::Tensor& input, at::IntArrayRef shape,
                                 const OptionalTensor& weight, const OptionalTensor& bias,
                                 double epsilon) {
  const at::ScalarType dtype = input.scalar_type();
  const int64_t leading = input.dim() - shape.size();
  if (!is_readable(input, dtype) || shape.empty() || leading < 0 ||
      input.sizes().slice(leading) != shape) {
    return {};
  }
  const at::ScalarType parameter_dtype = given(weight) ? weight->scalar_type()
                                         : given(bias) ? bias->scalar_type()
                                                       : dtype;
  if (parameter_dtype != dtype && parameter_dtype != at::kFloat) return {};
  for (const OptionalTensor* t : {&weight, &bias}) {
    if (given(*t) &&
        !(is_readable(**t, parameter_dtype) && (*t)->sizes() == shape && (*t)->is_contiguous())) {
      return {};
    }
  }

  INTEL_EXT_RECORD("row_norm");
  at::DimVector row_sizes(input.sizes().slice(0, leading));
  row_sizes.resize(input.dim(), 1);
  Triple results = {ops::empty_result(input.sizes(), dtype),
                    ops::empty_result(row_sizes, parameter_dtype),
                    ops::empty_result(row_sizes, parameter_dtype)};
  const auto& [out, mean, inverse] = results;
  ops::launch(
      {cpu::LayerNorm{input.expect_contiguous()->const_data_ptr(), out.mutable_data_ptr(),
                      ops::dtype_of(dtype), given(weight) ? weight->const_data_ptr() : nullptr,
                      given(bias) ? bias->const_data_ptr() : nullptr, mean.mutable_data_ptr(),
                      inverse.mutable_data_ptr(), ops::dtype_of(parameter_dtype), mean.numel(),
                      input.numel() / mean.numel(), static_cast<float>(epsilon)}});
  return results;
}

OptionalTensor mean(const at::Tensor& input, at::OptionalIntArrayRef axes, bool keep_axes,
                    std::optional<at::ScalarType> dtype) {
  if (dtype || !axes || axes->size() != 2 || !is_channels_last_image(input)) return {};
  const auto has = [&](int64_t axis) {
    return std::ranges::count(*axes, axis) + std::ranges::count(*axes, axis - 4) == 1;
  };
  if (!has(2) || !has(3)) return {};

  INTEL_EXT_RECORD("pool");
  const at::DimVector sizes = {input.size(0), input.size(1), 1, 1};
  at::Tensor out =
      ops::empty_result(at::IntArrayRef(sizes).slice(0, keep_axes ? 4 : 2), input.scalar_type());
  pool(&cpu::Kernels::mean_pool, input, out, {input.size(2)}, {input.size(3)});
  return out;
}

OptionalTensor mul(const at::Tensor& first, const at::Tensor& second) {
  if (first.dim() != 4 || second.dim() != 4) return {};
  const bool gate_first = first.numel() < second.numel();
  const at::Tensor &input = gate_first ? second : first, &gate = gate_first ? first : second;
  if (gate.sizes() != at::IntArrayRef{input.size(0), input.size(1), 1, 1} ||
      !is_channels_last_image(input) || !is_readable(gate, input.scalar_type()) ||
      !gate.is_contiguous()) {
    return {};
  }
  INTEL_EXT_RECORD("gate");
  at::Tensor out = ops::empty_channels_last(input.sizes(), input.scalar_type());
  pool(&cpu::Kernels::gate, input, out, {input.size(2)}, {input.size(3)}, gate.const_data_ptr());
  return out;
}

OptionalTensor max_pool2d(const at::Tensor& input, at::IntArrayRef kernel, at::IntArrayRef stride,
                          at::IntArrayRef padding, at::IntArrayRef dilation, bool ceil_mode) {
  if (!is_channels_last_image(input)) return {};
  if (stride.empty()) stride = kernel;
  for (const at::IntArrayRef values : {kernel, stride, padding, dilation}) {
    if (values.empty() || values.size() > 2 || std::ranges::max(values) > INT16_MAX) return {};
  }
  cpu::Axis axes[2];
  for (const size_t i : {0, 1}) {
    const auto get = [&](at::IntArrayRef values) { return values[i % values.size()]; };
    cpu::Axis& a =
        axes[i] = {input.size(2 + i), 0, get(kernel), get(stride), get(padding), get(dilation)};
    if (std::min({a.kernel, a.stride, a.dilation}) < 1 || a.padding < 0 || a.padding > a.kernel / 2)
      return {};
    a.output = at::native::pooling_output_shape(a.input, a.kernel, a.padding, a.stride, a.dilation,
                                                ceil_mode);
    if (a.output < 1) return {};
  }

  INTEL_EXT_RECORD("pool");
  at::Tensor out = ops::empty_channels_last(
      {input.size(0), input.size(1), axes[0].output, axes[1].output}, input.scalar_type());
  pool(&cpu::Kernels::max_pool, input, out, axes[0], axes[1]);
  return out;
}

}  // namespace intel_ext::overrides
