// LayerNorm, GroupNorm and softmax.

#include "cpu/normalization.h"
#include "cpu/table.h"
#include "ops/autograd/row_norms.h"
#include "ops/channel_sums.h"
#include "ops/checks.h"
#include "ops/summed_norm.h"
#include "overrides/kernels.h"

namespace intel_ext::overrides {
namespace {

// The dtype of a norm's weight and bias, which its statistics get too, if the kernels can read
// them.
std::optional<at::ScalarType> dtype_of_parameters(at::ScalarType dtype, at::IntArrayRef shape,
                                                  const OptionalTensor& weight,
                                                  const OptionalTensor& bias) {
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
  return parameter_dtype;
}

std::optional<Triple> normalize(Emitter& emit, cpu::Addends addends, const at::Tensor& input,
                                at::IntArrayRef shape, const OptionalTensor& weight,
                                const OptionalTensor& bias, double epsilon) {
  const at::ScalarType dtype = input.scalar_type();
  const int64_t leading = input.dim() - shape.size();
  if (!is_readable(input, dtype) || shape.empty() || leading < 0 ||
      input.sizes().slice(leading) != shape) {
    return {};
  }
  const auto found = dtype_of_parameters(dtype, shape, weight, bias);
  if (!found) return {};
  const at::ScalarType parameter_dtype = *found;

  INTEL_EXT_RECORD("row_norm");
  at::DimVector row_sizes(input.sizes().slice(0, leading));
  row_sizes.resize(input.dim(), 1);
  Triple results = {emit.result(input.sizes(), dtype), emit.result(row_sizes, parameter_dtype),
                    emit.result(row_sizes, parameter_dtype)};
  const auto& [out, mean, inverse] = results;
  const at::Tensor dense = emit.view_or_copy(input.contiguous(), input);
  const cpu::LayerNorm norm = {dense.const_data_ptr(),
                               out.mutable_data_ptr(),
                               ops::dtype_of(dtype),
                               given(weight) ? weight->const_data_ptr() : nullptr,
                               given(bias) ? bias->const_data_ptr() : nullptr,
                               mean.mutable_data_ptr(),
                               inverse.mutable_data_ptr(),
                               ops::dtype_of(parameter_dtype),
                               mean.numel(),
                               input.numel() / mean.numel(),
                               static_cast<float>(epsilon)};
  emit.launch([norm, addends] { ops::kernels().layer_norm(norm, addends, threads()); });
  return results;
}

}  // namespace

std::optional<Triple> layer_norm(const at::Tensor& input, c10::SymIntArrayRef shape,
                                 const OptionalTensor& weight, const OptionalTensor& bias,
                                 double epsilon) {
  return normalize(Emitter::at_once(), {}, input, C10_AS_INTARRAYREF_SLOW(shape), weight, bias,
                   epsilon);
}

std::optional<Triple> layer_norm_gradients(const at::Tensor& gradient, const at::Tensor& input,
                                           c10::SymIntArrayRef symbolic_shape,
                                           const at::Tensor& mean,
                                           const at::Tensor& inverse_deviation,
                                           const OptionalTensor& weight, const OptionalTensor& bias,
                                           std::array<bool, 3> wanted) {
  const at::IntArrayRef shape = C10_AS_INTARRAYREF_SLOW(symbolic_shape);
  const at::ScalarType dtype = input.scalar_type();
  const int64_t leading = input.dim() - shape.size(), columns = c10::multiply_integers(shape);
  const auto parameter_dtype = dtype_of_parameters(dtype, shape, weight, bias);
  if (!is_readable(input, dtype) || !is_readable(gradient, dtype) ||
      gradient.sizes() != input.sizes() || shape.empty() || leading < 0 ||
      input.sizes().slice(leading) != shape || !parameter_dtype || (wanted[1] && !given(weight)) ||
      (wanted[2] && !given(bias))) {
    return {};
  }
  for (const at::Tensor* t : {&mean, &inverse_deviation}) {
    if (!is_readable(*t, *parameter_dtype) || t->numel() != input.numel() / columns) return {};
  }
  const ops::NormGradients found =
      ops::norm_gradients({gradient, input, columns, weight, mean, inverse_deviation, 0, wanted[0],
                           wanted[1] || wanted[2]});
  const auto shaped = [&](bool is_wanted, const at::Tensor& t) {
    return is_wanted ? t.view(shape).to(*parameter_dtype) : at::Tensor();
  };
  return Triple(found.input, shaped(wanted[1], found.weight), shaped(wanted[2], found.bias));
}

std::optional<Triple> group_norm(const at::Tensor& input, const OptionalTensor& weight,
                                 const OptionalTensor& bias, c10::SymInt given_batch,
                                 c10::SymInt given_channels, c10::SymInt given_pixels,
                                 int64_t groups, double epsilon) {
  const int64_t batch = given_batch.expect_int(), channels = given_channels.expect_int(),
                pixels = given_pixels.expect_int();
  const at::ScalarType dtype = input.scalar_type();
  if (!is_readable(input, dtype) || input.dim() < 3 || !input.is_contiguous() ||
      ops::looks_channels_last(input) || input.size(0) != batch || input.size(1) != channels ||
      input.numel() / batch / channels != pixels || pixels < 16 || groups <= 0 ||
      channels % groups != 0) {
    return {};
  }
  const auto parameter_dtype = dtype_of_parameters(dtype, channels, weight, bias);
  if (!parameter_dtype) return {};

  INTEL_EXT_RECORD("group_norm");
  const at::Tensor out = empty_result(input.sizes(), dtype);
  const at::Tensor mean = empty_result({batch, groups}, at::kFloat),
                   inverse = empty_result({batch, groups}, at::kFloat);
  const ops::ChannelValues scale(channels, weight, 1), shift(channels, bias, 0);
  ops::kernels().group_norm(
      {input.const_data_ptr(), out.mutable_data_ptr(), ops::dtype_of(dtype), batch, groups,
       channels / groups, pixels, scale.data(), shift.data(), static_cast<float>(epsilon),
       mean.mutable_data_ptr<float>(), inverse.mutable_data_ptr<float>()},
      threads());
  return Triple(out, mean.to(*parameter_dtype), inverse.to(*parameter_dtype));
}

OptionalTensor softmax(Emitter& emit, const at::Tensor& input, int64_t axis, bool widens) {
  const at::ScalarType dtype = input.scalar_type();
  if (widens || !is_readable(input, dtype) || input.dim() == 0 ||
      (axis != -1 && axis != input.dim() - 1) || !input.is_contiguous()) {
    return {};
  }
  INTEL_EXT_RECORD("row_softmax");
  at::Tensor out = emit.result(input.sizes(), dtype);
  const cpu::Softmax rows = {input.const_data_ptr(), out.mutable_data_ptr(), ops::dtype_of(dtype),
                             input.numel() / input.size(-1), input.size(-1)};
  emit.launch([rows] { ops::kernels().softmax(rows, threads()); });
  return out;
}

namespace {

OptionalTensor layer_norm_row(Emitter& emit, cpu::Addends addends, const at::Tensor& input,
                              at::IntArrayRef shape, const OptionalTensor& weight,
                              const OptionalTensor& bias, double epsilon, bool) {
  auto results = normalize(emit, addends, input, shape, weight, bias, epsilon);
  return results ? OptionalTensor(std::get<0>(*std::move(results))) : std::nullopt;
}

OptionalTensor softmax_row(Emitter& emit, const at::Tensor& input, int64_t axis,
                           std::optional<at::ScalarType> dtype) {
  return softmax(emit, input, axis, dtype && dtype != input.scalar_type());
}

const ops::Row kNormRows[] = {{"aten::layer_norm", ops::without_sum(layer_norm_row)},
                              {"program::add_layer_norm", ops::with_sum(layer_norm_row)},
                              {"aten::softmax.int", softmax_row}};

}  // namespace
}  // namespace intel_ext::overrides
