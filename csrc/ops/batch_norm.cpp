// intel_ext::batch_norm: BatchNorm with an epilogue's residuals and activation.

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/batch_norm.h>
#include <torch/library.h>

#include "cpu/table.h"
#include "ops/autograd/functions.h"
#include "ops/bound_epilogue.h"
#include "ops/channel_sums.h"
#include "ops/host.h"
#include "ops/layout.h"
#include "ops/table.h"
#include "ops/twins.h"

namespace intel_ext::ops {
namespace {

// Stock takes whatever else there is, or says what is wrong with it.
bool has_kernel(const at::Tensor& input, const Epilogue& e, bool training) {
  if (!is_plain(input) || !is_dense_channels_last(input)) return false;
  const int64_t channels = input.size(1);
  std::optional<at::ScalarType> dtype;
  for (const OptionalTensor* t : {&e.norm_mean, &e.norm_var, &e.norm_weight, &e.norm_bias}) {
    if (!given(*t)) continue;
    if (!dtype) dtype = (*t)->scalar_type();
    if (!is_plain(**t) || (*t)->sizes() != at::IntArrayRef{channels} ||
        (*t)->scalar_type() != dtype || (dtype != at::kFloat && dtype != input.scalar_type())) {
      return false;
    }
  }
  for (const OptionalTensor* t : {&e.before, &e.after}) {
    if (given(*t) && !(is_plain(**t) && (*t)->scalar_type() == input.scalar_type())) return false;
  }
  if (given(e.norm_mean) != given(e.norm_var) || (given(e.slope) && !is_plain(*e.slope)))
    return false;
  if (given(e.norm_mean) && (e.norm_mean->requires_grad() || e.norm_var->requires_grad()))
    return false;
  return (training ? input.numel() > channels : given(e.norm_mean)) &&
         residuals_fit(e, input.sym_sizes());
}

void update(const at::Tensor& running, const ChannelValues& batch, double momentum, double factor) {
  // As in stock, the version stays, so that an earlier call's backward pass is still allowed.
  const at::AutoDispatchBelowADInplaceOrView below;
  ChannelValues values(running.numel(), running, 0);
  for (int64_t c = 0; c < running.numel(); ++c) {
    values[c] = (1 - momentum) * values[c] + momentum * factor * batch[c];
  }
  running.copy_(values.tensor());
}

// The kernel computes scale * x + shift, whose terms cancel where a channel's mean is far from
// zero: at 64 deviations, their rounding is 4e-6 of one. Such means move out of the input and of
// `mean`.
at::Tensor centre_flat_channels(const at::Tensor& input, ChannelValues& mean,
                                const ChannelValues& variance, double eps) {
  const int64_t channels = input.size(1);
  ChannelValues far(channels);
  for (int64_t c = 0; c < channels; ++c) {
    if (double(mean[c]) * mean[c] > 64 * 64 * (variance[c] + eps)) far[c] = mean[c];
  }
  if (std::ranges::all_of(far, [](float v) { return v == 0; })) return input;
  const at::Tensor centres = far.tensor().to(input.scalar_type());
  const ChannelValues rounded(channels, centres, 0);
  for (int64_t c = 0; c < channels; ++c) mean[c] -= rounded[c];
  return input.movedim(1, -1).sub(centres).movedim(-1, 1);
}

at::Tensor batch_norm(const at::Tensor& input, const OptionalTensor& running_mean,
                      const OptionalTensor& running_var, const OptionalTensor& weight,
                      const OptionalTensor& bias, bool training, double momentum, double eps,
                      const OptionalTensor& before, std::string_view activation,
                      at::ArrayRef<double> activation_args, const OptionalTensor& slope,
                      const OptionalTensor& after, std::string_view after_op) {
  TORCH_CHECK(input.defined() && !input.is_nested() && input.dim() >= 2, kBatchNorm,
              ": expected a dense input of shape [batch, channels, ...]");
  Epilogue e = {{}, {}, {}, {}, eps, before, activation, activation_args, slope, after, after_op};
  check_epilogue(kBatchNorm, e, input.sym_sizes(), input.sym_size(1));
  std::tie(e.norm_mean, e.norm_var, e.norm_weight, e.norm_bias) =
      std::tie(running_mean, running_var, weight, bias);
  const auto on_stock = [&] {
    const at::Tensor y = at::batch_norm(input, weight, bias, running_mean, running_var, training,
                                        momentum, eps, at::globalContext().userEnabledCuDNN());
    return finish_tail(kBatchNorm, y, {{}, e, {y.scalar_type(), {}}}, input.dim() - 2);
  };
  if (!has_kernel(input, e, training)) return on_stock();
  if (!training) return tail_with_gradient(input, {kBatchNorm, std::move(e), false});

  auto [mean, variance] = batch_statistics({input.const_data_ptr(), dtype_of(input), input.size(1)},
                                           input.numel() / input.size(1));
  // Stock may sum in double, where the squares do not overflow.
  if (!std::ranges::all_of(variance, [](float v) { return std::isfinite(v); })) return on_stock();
  if (given(running_mean)) {
    const double rows = input.numel() / input.size(1);
    update(*running_mean, mean, momentum, 1);
    update(*running_var, variance, momentum, rows / (rows - 1));
  }
  const at::Tensor centred = centre_flat_channels(input, mean, variance, eps);
  e.norm_mean = mean.tensor();
  e.norm_var = variance.tensor();
  return tail_with_gradient(centred, {kBatchNorm, std::move(e), true});
}

// Stock's op on running statistics, where it follows no layer, and then an activation.
OptionalTensor norm_row(Emitter& emit, const at::Tensor& input, const OptionalTensor& weight,
                        const OptionalTensor& bias, const OptionalTensor& mean,
                        const OptionalTensor& variance, bool training, double, double eps, bool,
                        std::string_view activation) {
  Layer layer = {{}, {mean, variance, weight, bias, eps, {}, activation, {}, {}, {}}, {}};
  if (training || !has_channels_last_strides(input) || !has_kernel(input, layer.epilogue, false))
    return {};
  INTEL_EXT_RECORD("scale_and_shift");
  at::Tensor out = empty_channels_last(input.sizes(), input.scalar_type(), emit);
  const BoundEpilogue epilogue(kBatchNorm, layer, out, 1, emit);
  const cpu::Rows sums = {input.const_data_ptr(), dtype_of(input), input.size(1)};
  emit.launch([sums, rows = input.numel() / input.size(1), tail = epilogue.get()] {
    kernels().epilogue(sums, rows, tail.channels, tail.folded(), threads());
  });
  return out;
}

const Row kBatchNormRows[] = {{"aten::batch_norm", Emit([](Emitter& emit, Stack& stack) {
                                 stack.emplace_back("none");
                                 return unboxed(norm_row)(emit, stack);
                               })},
                              // Its result stands in for the norm's too.
                              {"program::activated_norm", Emit([](Emitter& emit, Stack& stack) {
                                 return unboxed(norm_row)(emit, stack) &&
                                        (stack.push_back(c10::IValue(stack[0])), true);
                               })}};

}  // namespace

// Being made of other ops and autograd nodes, it needs no kernel for autograd, autocast or fakes.
TORCH_LIBRARY_FRAGMENT(intel_ext, m) {
  m.def(
      "batch_norm(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
      "Tensor? weight=None, Tensor? bias=None, bool training=False, float momentum=0.1, "
      "float eps=1e-05, Tensor? before=None, str activation=\"none\", float[] activation_args=[], "
      "Tensor? slope=None, Tensor? after=None, str after_op=\"add\") -> Tensor",
      {at::Tag::pt2_compliant_tag});
  m.impl("batch_norm",
         torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(batch_norm)));
}

}  // namespace intel_ext::ops
