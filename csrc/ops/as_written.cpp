#include "ops/as_written.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/complex.h>
#include <ATen/ops/imag.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/prelu.h>
#include <ATen/ops/real.h>
#include <torch/csrc/autograd/function.h>

#include "ops/activations.h"
#include "ops/host.h"
#include "ops/layout.h"
#include "ops/twins.h"
#include "runtime/adoption.h"

// Its header would bring in all of TorchScript.
namespace torch::jit {
TORCH_API bool autocastEnabled();
}

namespace intel_ext::ops {
namespace {

at::ScalarType widened(at::ScalarType dtype) {
  return c10::isReducedFloatingType(dtype) ? at::kFloat : dtype;
}

bool script_widens(std::string_view activation) {
  return activation.starts_with("gelu") || activation == "softplus";
}

// `at::convolution` takes only real tensors.
at::Tensor convolve(const at::Tensor& x, const at::Tensor& w, const OptionalTensor& bias,
                    const Geometry& geometry, const ConvolutionShape& shape) {
  if (!x.is_complex() || !w.is_complex()) return stock_convolution(x, w, bias, geometry, shape);
  const auto times = [&](const at::Tensor& a, const at::Tensor& b) {
    return stock_convolution(a, b, {}, geometry, shape);
  };
  const at::Tensor a = at::real(x), b = at::imag(x), c = at::real(w), d = at::imag(w);
  const at::Tensor y = at::complex(times(a, c).sub(times(b, d)), times(a, d).add(times(b, c)));
  return given(bias) ? y.movedim(1, -1).add(*bias).movedim(-1, 1) : y;
}

}  // namespace

int autocast_depth() {
  at::autocast::increment_nesting();
  return at::autocast::decrement_nesting();
}

// Outside autocast, such a region changes nothing but the depth of nesting.
bool autocast_is_turned_off(at::DeviceType device) {
  const int depth = autocast_depth();
  if (depth == 0 ||
      (at::autocast::is_autocast_available(device) && at::autocast::is_autocast_enabled(device))) {
    return false;
  }
  return !torch::autograd::get_current_node() || depth > region_floor().value_or(depth);
}

std::optional<int>& region_floor() {
  thread_local std::optional<int> floor;
  return floor;
}

void apply_autocast(Layer& layer, int64_t& written, bool in_script) {
  const auto dtype = autocast_dtype(layer.operands);
  if (!dtype) return;
  layer.policy.dtype = dtype;
  if (!written || (written & kAutocast)) return;
  written |= kAutocast;
  if (in_script && torch::jit::autocastEnabled()) written |= kScriptAutocast;
}

WrittenCall::WrittenCall(const Layer& layer, const Geometry* geometry, int64_t written)
    : layer_(layer), written_(written), wish_(layer.policy.dtype) {
  TORCH_CHECK(layer.operands.input.defined() && layer.operands.weight.defined(),
              geometry ? kConvolution : kLinear, ": expected an input and a weight, but got None");
  TORCH_CHECK_VALUE(written > 0 && written < 2 * kOpenEnded && (wish_ || !has(kAutocast)),
                    geometry ? kConvolution : kLinear, ": as_written cannot be ", written,
                    "; a later release of intel_ext may know it");
  if (has(kOwnsWeight)) adopt_weight(layer.operands.weight);
  if (geometry) geometry_ = *geometry;
  if (geometry && has(kSamePadding)) spell_out_padding();
  choose_dtypes();
  if (geometry && !geometry->channels_last) follow_stocks_backend();
}

// A leading residual decides the layout instead, and stock's norm of a sequence is channels-first.
void WrittenCall::follow_stocks_backend() {
  const Epilogue& e = layer_.epilogue;
  if ((given(e.before) && has(kBeforeFirst)) || (given(e.after) && has(kAfterFirst)) ||
      (rank() == 3 && given(e.norm_mean))) {
    return;
  }
  for (const at::Tensor* t : {&layer_.operands.input, &layer_.operands.weight}) {
    if (!is_strided(*t) || at::isTensorSubclassLike(*t)) return;
  }
  const bool channels_last = stock_is_channels_last();
  if (rank() == 3) geometry_->channels_last = channels_last;
  drops_channels_last_ = rank() > 3 && !channels_last;
}

bool WrittenCall::stock_is_channels_last() const {
  const auto& [input, weight, bias] = layer_.operands;
  if (rank() < 3 || (input.dim() != rank() && input.dim() != rank() - 1)) return false;
  return ops::stock_is_channels_last(layer_.operands, *geometry_,
                                     has(kAutocast) ? *wish_ : weight.scalar_type());
}

void WrittenCall::spell_out_padding() {
  const int64_t axes = rank() - 2;
  const at::IntArrayRef gaps = geometry_->dilation;
  TORCH_CHECK(axes > 0 && (gaps.size() == 1 || std::ssize(gaps) == axes) &&
                  std::ranges::all_of(geometry_->stride, [](int64_t step) { return step == 1; }),
              kConvolution, ": padding='same' needs a stride of 1 and a dilation for each axis");
  padding_.resize(2 * axes);
  for (int64_t axis = 0; axis < axes; ++axis) {
    const int64_t kernel = layer_.operands.weight.sym_size(axis + 2).guard_int(__FILE__, __LINE__);
    const int64_t total = (kernel - 1) * gaps[axis % gaps.size()];
    padding_[axis] = total / 2;
    padding_[axes + axis] = total - total / 2;
  }
  geometry_->padding = padding_;
}

// The result gets the dtype that the stock calls would give it, unless it may stay narrow.
void WrittenCall::choose_dtypes() {
  const Epilogue& e = layer_.epilogue;
  const at::Tensor& input = layer_.operands.input;
  const at::ScalarType stored = layer_.operands.weight.scalar_type(), fed = input.scalar_type();
  const bool lowered = has(kAutocast) || (wish_ && has_kernels(stored) && has_kernels(fed) &&
                                          !autocast_is_turned_off(input.device().type()));
  // Stock takes an input of low precision for a float32 weight only under autocast.
  const bool as_autocast =
      has(kAutocast) || (lowered && stored == at::kFloat && fed != stored && !has(kNarrowInput));
  const bool narrow = lowered && has(kNarrowResult) && !as_autocast;

  at::ScalarType out = as_autocast || (narrow && stored == at::kFloat) ? *wish_ : stored;
  const auto promote = [&](const OptionalTensor& operand, bool in_place) {
    if (!given(operand) || in_place || !is_computable(operand->scalar_type())) return;
    out = c10::promoteTypes(has(kScriptAutocast) ? widened(out) : out, operand->scalar_type());
  };
  if (has(kNormPromotes) && !narrow) {
    for (const auto* t : {&e.norm_mean, &e.norm_var, &e.norm_weight, &e.norm_bias})
      promote(*t, false);
  }
  promote(e.before, has(kBeforeInPlace));
  if (as_autocast && given(e.slope) && out != at::kDouble) out = *wish_;
  if (has(kScriptAutocast) && script_widens(e.activation)) out = widened(out);
  promote(e.after, has(kAfterInPlace));
  layer_.policy.dtype = lowered ? wish_ : std::nullopt;
  layer_.policy.out_dtype = out;
}

c10::SymInt WrittenCall::outputs() const {
  const at::Tensor& weight = layer_.operands.weight;
  return geometry_ && geometry_->transposed ? weight.sym_size(1) * geometry_->groups
                                            : weight.sym_size(0);
}

bool WrittenCall::operands_fit() const {
  bool fit = true;
  layer_.for_each_tensor([&](const char*, const at::Tensor& t) {
    fit = fit && is_strided(t) && is_computable(t.scalar_type());
  });
  const OptionalTensor& bias = layer_.operands.bias;
  return fit && (geometry_ ? rank() > 2 : rank() == 2) &&
         (!given(bias) || (bias->dim() == 1 && bias->sym_size(0) == outputs()));
}

bool WrittenCall::tail_fits() const {
  const Epilogue& e = layer_.epilogue;
  const at::Tensor& input = layer_.operands.input;
  // Off the CPU, autocast computes softplus in fp32.
  if (!input.is_cpu() && e.activation == "softplus" && has(kAutocast)) return false;
  // Stock's norm and PReLU work along axis 1, whatever the layer's channel axis is.
  const bool per_channel = given(e.norm_mean) || (given(e.slope) && e.slope->sym_numel() > 1);
  if (per_channel && input.dim() != rank()) return false;
  // A norm that is written out in tensor ops broadcasts, and differentiates its statistics.
  for (const auto* t : {&e.norm_mean, &e.norm_var, &e.norm_weight, &e.norm_bias}) {
    if (has(kNormPromotes) && given(*t) &&
        ((*t)->dim() != 1 || (*t)->sym_size(0) != outputs() || (*t)->requires_grad()))
      return false;
  }
  if (!given(e.before) && !given(e.after)) return true;

  const at::SymDimVector result = geometry_ ? convolution_shape(layer_.operands, *geometry_).result
                                            : linear_shape(layer_.operands);
  const auto fits = [&](const OptionalTensor& residual, bool first) {
    if (!given(residual)) return true;
    if (residual->dim() == 0 || residual->device() != input.device()) return false;
    if (!broadcasts_to(residual->sym_sizes(), result)) return false;
    if (!first) return true;
    const bool channels_last = geometry_ && residual->dim() == rank() &&
                               result_is_channels_last(layer_.operands, *geometry_);
    if (channels_last &&
        (is_dense_channels_last(*residual) ||
         (residual->is_cpu() && pixel_stride(*residual) && looks_channels_last(*residual))))
      return true;
    return residual->is_contiguous() && (!channels_last || geometry_->channels_last);
  };
  return fits(e.before, has(kBeforeFirst)) && fits(e.after, has(kAfterFirst));
}

bool WrittenCall::must_reset_strides(const at::Tensor& result) const {
  if (drops_channels_last_ && result_is_channels_last(layer_.operands, *geometry_)) return true;
  return geometry_ && has(kResetsStrides) && !geometry_->channels_last && result.is_contiguous() &&
         looks_channels_last(result);
}

at::Tensor WrittenCall::in_steps() const {
  const Epilogue& e = layer_.epilogue;
  Layer head = layer_;
  head.policy.dtype = wish_;
  Epilogue& rest = head.epilogue;
  const auto run_head = [&](int64_t dropped = 0) {
    return call_as_written(head, geometry_ ? &*geometry_ : nullptr,
                           written_ & ~(kNarrowResult | kResetsStrides | dropped));
  };
  const auto combine = [&](at::Tensor y, const at::Tensor& other, bool multiplies, Written first,
                           Written in_place) {
    if (has(in_place)) return multiplies ? y.mul_(other) : y.add_(other);
    if (has(kScriptAutocast)) y = y.to(widened(y.scalar_type()));
    const auto [left, right] = has(first) ? std::pair(other, y) : std::pair(y, other);
    return multiplies ? left.mul(right) : left.add(right);
  };

  if (given(e.after)) {
    rest.after.reset();
    return combine(run_head(), *e.after, e.after_op == "mul", kAfterFirst, kAfterInPlace);
  }
  if (e.activation != "none") {
    rest.activation = "none";
    rest.activation_args = {};
    rest.slope.reset();
    return stock_activation(run_head());
  }
  if (given(e.before)) {
    rest.before.reset();
    return combine(run_head(), *e.before, false, kBeforeFirst, kBeforeInPlace);
  }
  if (!given(e.norm_mean)) return stock_layer();
  rest = {};
  return stock_norm(run_head(kNormPromotes));
}

at::Tensor WrittenCall::stock_activation(at::Tensor y) const {
  const Epilogue& e = layer_.epilogue;
  if (given(e.slope)) {
    const bool casts = has(kAutocast) && has_kernels(y.scalar_type());
    return casts ? at::prelu(y.to(*wish_), e.slope->to(*wish_)) : at::prelu(y, *e.slope);
  }
  const Activation& activation = find_activation(geometry_ ? kConvolution : kLinear, e.activation);
  TORCH_CHECK_VALUE(e.activation_args.size() <= activation.arity && e.activation != "prelu",
                    "intel_ext: wrong arguments for ", e.activation);
  if ((has(kScriptAutocast) && script_widens(e.activation)) ||
      (has(kAutocast) && !y.is_cpu() && e.activation == "softplus")) {
    y = y.to(widened(y.scalar_type()));
  }
  return activation.twin(y, activation.with(e.activation_args), {});
}

at::Tensor WrittenCall::stock_norm(const at::Tensor& y) const {
  const Epilogue& e = layer_.epilogue;
  if (!has(kNormPromotes)) {
    return at::batch_norm(y, e.norm_weight, e.norm_bias, e.norm_mean, e.norm_var,
                          /*training=*/false, /*momentum=*/0, e.norm_eps,
                          at::globalContext().userEnabledCuDNN());
  }
  at::DimVector shape(rank(), 1);
  shape[1] = -1;
  const auto spread = [&](const OptionalTensor& t) { return t.value().reshape(shape); };
  const at::Tensor scale = spread(e.norm_weight).mul(spread(e.norm_var).add(e.norm_eps).rsqrt());
  return y.mul(scale).add(spread(e.norm_bias).sub(spread(e.norm_mean).mul(scale)));
}

at::Tensor WrittenCall::stock_layer() const {
  auto [input, weight, bias] = layer_.operands;
  if (has(kAutocast)) {
    for (at::Tensor* t : {&input, &weight, given(bias) ? &*bias : nullptr}) {
      if (t && has_kernels(t->scalar_type())) *t = t->to(*wish_);
    }
  } else if (has(kNarrowInput) && wish_ == input.scalar_type()) {
    input = input.to(weight.scalar_type());
  }
  if (!geometry_) return at::linear(input, weight, bias);
  const ConvolutionShape shape = convolution_shape({input, weight, {}}, *geometry_);
  const at::Tensor y =
      convolve(shape.batched ? input : input.unsqueeze(0), weight, bias, *geometry_, shape);
  return shape.batched ? y : y.squeeze(0);
}

}  // namespace intel_ext::ops
