#include "ops/checks.h"

#include <cmath>

#include "ops/activations.h"
#include "ops/host.h"

namespace intel_ext::ops {
namespace {

// Sums and products of two such values stay far inside 64 bits.
constexpr int64_t kLargestSetting = std::numeric_limits<int32_t>::max();

void check_operands(const char* op, const Operands& operands) {
  TORCH_CHECK(operands.input.defined() && operands.weight.defined(), op,
              ": expected an input and a weight, but got None");
  for (const at::Tensor* tensor : {&operands.input, &operands.weight}) {
    TORCH_CHECK(!tensor->is_nested(), op, ": expected dense tensors, but got a nested one");
  }
}

at::DimVector per_axis(const char* name, at::IntArrayRef values, int64_t axes, int64_t lowest) {
  TORCH_CHECK(values.size() == 1 || std::ssize(values) == axes, kConvolution, ": expected ", name,
              " to have one value, or one for each of ", axes, " spatial axes, but got ", values);
  for (const int64_t value : values) {
    TORCH_CHECK(lowest <= value && value <= kLargestSetting, kConvolution, ": expected ", name,
                " between ", lowest, " and ", kLargestSetting, ", but got ", values);
  }
  return values.size() == 1 ? at::DimVector(axes, values[0]) : at::DimVector(values);
}

c10::SymInt output_size(const ConvolutionShape& s, bool transposed, int64_t axis,
                        const c10::SymInt& input, const c10::SymInt& kernel) {
  TORCH_CHECK(kernel > 0 && kernel <= kLargestSetting, kConvolution,
              ": expected a kernel size between 1 and ", kLargestSetting, ", but got ", kernel);
  const c10::SymInt span = (kernel - 1) * s.dilation[axis] + 1;
  const int64_t padding = s.leading[axis] + s.trailing[axis];
  if (transposed) {
    const c10::SymInt size = (input - 1) * s.stride[axis] + span - padding + s.output_padding[axis];
    TORCH_CHECK(size > 0, kConvolution, ": the output would have size ", size, " on spatial axis ",
                axis);
    return size;
  }
  TORCH_CHECK(input + padding >= span, kConvolution, ": the kernel spans ", span,
              " positions on spatial axis ", axis, ", but the padded input has only ",
              input + padding);
  return (input + padding - span) / s.stride[axis] + 1;
}

bool broadcasts_with(at::SymIntArrayRef a, at::SymIntArrayRef b) {
  const size_t shared = std::min(a.size(), b.size());
  return std::equal(a.rbegin(), a.rbegin() + shared, b.rbegin(),
                    [](const auto& m, const auto& n) { return m == n || m == 1 || n == 1; });
}

}  // namespace

void check_epilogue(const char* op, const Epilogue& e, at::SymIntArrayRef result,
                    const c10::SymInt& channels) {
  TORCH_CHECK(given(e.norm_mean) == given(e.norm_var) &&
                  (given(e.norm_mean) || !(given(e.norm_weight) || given(e.norm_bias))),
              op, ": a norm needs both norm_mean and norm_var");
  TORCH_CHECK_VALUE(e.norm_eps >= 0, op, ": expected norm_eps of 0 or more, but got ", e.norm_eps);
  for (const auto& [name, residual] : {std::pair{"before", &e.before}, {"after", &e.after}}) {
    TORCH_CHECK(!given(*residual) || broadcasts_with((*residual)->sym_sizes(), result), op,
                ": expected '", name, "' to broadcast with the layer's result, of shape ", result,
                ", but got ", (*residual)->sym_sizes());
  }
  TORCH_CHECK_VALUE(e.after_op == "add" || e.after_op == "mul", op,
                    ": expected after_op to be 'add' or 'mul', but got '", e.after_op, "'");

  const Activation& activation = find_activation(op, e.activation);
  TORCH_CHECK_VALUE(e.activation_args.size() <= activation.arity, op, ": ", e.activation,
                    " takes at most ", activation.arity, " arguments, but got ", e.activation_args);
  for (const double value : e.activation_args) {
    TORCH_CHECK_VALUE(!std::isnan(value), op, ": an argument of ", e.activation, " is NaN");
  }
  TORCH_CHECK(given(e.slope) == (activation.kernel == cpu::Activation::prelu), op,
              ": prelu needs a slope, and no other activation takes one");
  TORCH_CHECK(!given(e.slope) || (e.slope->dim() <= 1 &&
                                  (e.slope->sym_numel() == 1 || e.slope->sym_numel() == channels)),
              op, ": expected 1 or ", channels, " slopes, but got shape ", e.slope->sym_sizes());
}

at::SymDimVector linear_shape(const Operands& operands) {
  check_operands(kLinear, operands);
  const auto& [input, weight, bias] = operands;
  TORCH_CHECK(weight.dim() == 2, kLinear,
              ": expected a weight of shape [outputs, inputs], but got ", weight.sym_sizes());
  TORCH_CHECK(input.dim() > 0 && input.sym_size(-1) == weight.sym_size(1), kLinear,
              ": expected an input of shape [..., ", weight.sym_size(1), "] for a weight of shape ",
              weight.sym_sizes(), ", but got ", input.sym_sizes());
  at::SymDimVector result(input.sym_sizes().begin(), input.sym_sizes().end());
  result.back() = weight.sym_size(0);
  return result;
}

ConvolutionShape convolution_shape(const Operands& operands, const Geometry& g) {
  check_operands(kConvolution, operands);
  const auto& [input, weight, bias] = operands;
  ConvolutionShape s;
  s.axes = weight.dim() - 2;
  TORCH_CHECK(1 <= s.axes && s.axes <= 3, kConvolution,
              ": expected a weight with 3, 4 or 5 dimensions, but got shape ", weight.sym_sizes());
  s.batched = input.dim() == weight.dim();
  TORCH_CHECK(s.batched || input.dim() == weight.dim() - 1, kConvolution,
              ": expected an input with ", weight.dim(), " dimensions, or ", weight.dim() - 1,
              " if unbatched, but got shape ", input.sym_sizes());

  s.stride = per_axis("stride", g.stride, s.axes, 1);
  s.dilation = per_axis("dilation", g.dilation, s.axes, 1);
  s.output_padding = per_axis("output_padding", g.output_padding, s.axes, 0);
  const bool two_sided = !g.transposed && std::ssize(g.padding) == 2 * s.axes;
  s.leading = per_axis("padding", two_sided ? g.padding.slice(0, s.axes) : g.padding, s.axes, 0);
  s.trailing = two_sided ? per_axis("padding", g.padding.slice(s.axes), s.axes, 0) : s.leading;
  for (int64_t axis = 0; axis < s.axes; ++axis) {
    const int64_t bound = g.transposed ? std::max(s.stride[axis], s.dilation[axis]) : 1;
    TORCH_CHECK(s.output_padding[axis] < bound, kConvolution,
                ": output_padding is for transposed convolution, and must be below stride or "
                "dilation, but got ",
                g.output_padding);
  }

  TORCH_CHECK(g.groups > 0 && weight.sym_size(0) >= g.groups && weight.sym_size(0) % g.groups == 0,
              kConvolution, ": expected groups to divide the first dimension of a weight of shape ",
              weight.sym_sizes(), ", but got ", g.groups);
  const c10::SymInt all = weight.sym_size(1) * g.groups;
  const c10::SymInt inputs = g.transposed ? weight.sym_size(0) : all;
  TORCH_CHECK(input.sym_size(s.channel_axis()) == inputs, kConvolution, ": expected ", inputs,
              " input channels for a weight of shape ", weight.sym_sizes(),
              " and groups=", g.groups, ", but got an input of shape ", input.sym_sizes());

  if (s.batched) s.result.push_back(input.sym_size(0));
  s.result.push_back(g.transposed ? all : weight.sym_size(0));
  for (int64_t axis = 0; axis < s.axes; ++axis) {
    s.result.push_back(output_size(s, g.transposed, axis, input.sym_size(axis - s.axes),
                                   weight.sym_size(axis + 2)));
  }
  return s;
}

void check_layer(const char* op, const Layer& layer, at::SymIntArrayRef result,
                 int64_t channel_axis) {
  const auto& [input, weight, bias] = layer.operands;
  const Epilogue& e = layer.epilogue;
  layer.for_each_tensor([&](const char* name, const at::Tensor& tensor) {
    TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested(), op, ": expected '", name,
                "' to be a dense tensor, but got a sparse, nested or opaque one");
    const bool is_residual =
        name == std::string_view("before") || name == std::string_view("after");
    TORCH_CHECK(is_computable(tensor.scalar_type()) ||
                    (is_residual && at::isIntegralType(tensor.scalar_type(), /*includeBool=*/true)),
                op, ": expected '", name, "' to be float32, bfloat16, float16 or float64, but got ",
                tensor.scalar_type());
    TORCH_CHECK(tensor.device() == input.device(), op, ": expected '", name,
                "' on the input's device, ", input.device(), ", but got ", tensor.device());
  });
  for (const auto& dtype : {layer.policy.dtype, layer.policy.out_dtype}) {
    TORCH_CHECK(!dtype || is_computable(*dtype), op,
                ": expected a dtype among float32, bfloat16, float16 and float64, but got ",
                *dtype);
  }
  TORCH_CHECK(layer.policy.dtype || input.scalar_type() == weight.scalar_type(), op,
              ": expected input and weight to have the same dtype, but got ", input.scalar_type(),
              " and ", weight.scalar_type());

  const c10::SymInt& channels = result[channel_axis];
  for (const auto& [name, values] : {std::pair{"bias", &bias},
                                     {"norm_mean", &e.norm_mean},
                                     {"norm_var", &e.norm_var},
                                     {"norm_weight", &e.norm_weight},
                                     {"norm_bias", &e.norm_bias}}) {
    TORCH_CHECK(!given(*values) || ((*values)->dim() == 1 && (*values)->sym_size(0) == channels),
                op, ": expected '", name, "' to have shape [", channels, "], but got ",
                (*values)->sym_sizes());
  }
  check_epilogue(op, e, result, channels);
}

bool broadcasts_to(at::SymIntArrayRef sizes, at::SymIntArrayRef result) {
  if (sizes.size() > result.size()) return false;
  return std::equal(sizes.rbegin(), sizes.rend(), result.rbegin(),
                    [](const auto& size, const auto& full) { return size == full || size == 1; });
}

bool residuals_fit(const Epilogue& e, at::SymIntArrayRef result) {
  const auto fits = [&](const OptionalTensor& r) {
    return !given(r) || (has_kernels(r->scalar_type()) && broadcasts_to(r->sym_sizes(), result));
  };
  return fits(e.before) && fits(e.after);
}

bool looks_channels_last(const at::Tensor& tensor) {
  return tensor.suggest_memory_format() != at::MemoryFormat::Contiguous;
}

bool result_is_channels_last(const Operands& operands, const Geometry& geometry) {
  const auto& [input, weight, bias] = operands;
  if (geometry.channels_last) return true;
  // Stock makes the input of a 1-D convolution contiguous first.
  if (weight.dim() == 3) return false;
  return looks_channels_last(weight) ||
         looks_channels_last(input.dim() == weight.dim() ? input : input.unsqueeze(0));
}

}  // namespace intel_ext::ops
