// intel_ext::sample_norm: GroupNorm or InstanceNorm, and an activation, in channels-last.
//
// Each sample is a batch norm's input, whose channels' statistics are merged within their groups.

#include <ATen/ops/group_norm.h>
#include <ATen/ops/instance_norm.h>
#include <torch/library.h>

#include <numeric>

#include "cpu/table.h"
#include "ops/autograd/node.h"
#include "ops/bound_epilogue.h"
#include "ops/channel_sums.h"
#include "ops/layout.h"
#include "ops/table.h"
#include "ops/twins.h"

namespace intel_ext::ops {
namespace {

constexpr const char* kSampleNorm = "intel_ext::sample_norm";
// In smaller samples, the calls for each take longer than stock's whole batch.
constexpr int64_t kFewestElements = 4096;

struct SampleNorm {
  at::Tensor input;
  int64_t groups;     // 0 for InstanceNorm
  Epilogue epilogue;  // without statistics

  int64_t group_channels() const { return groups ? input.size(1) / groups : 1; }
};

at::Tensor sample_norm_twin(const SampleNorm& n) {
  const Epilogue& e = n.epilogue;
  const bool cudnn = at::globalContext().userEnabledCuDNN();
  const at::Tensor y =
      n.groups ? at::group_norm(n.input, n.groups, e.norm_weight, e.norm_bias, e.norm_eps, cudnn)
               : at::instance_norm(n.input, e.norm_weight, e.norm_bias, {}, {}, true, 0, e.norm_eps,
                                   cudnn);
  return finish_tail(kSampleNorm, y, {{}, e, {y.scalar_type(), {}}}, n.input.dim() - 2);
}

bool fits_sample_kernels(const SampleNorm& n) {
  const at::Tensor& x = n.input;
  if (!is_plain(x) || x.dim() < 3 || x.is_contiguous() || !is_dense_channels_last(x) ||
      n.groups < 0 || (n.groups && x.size(1) % n.groups) ||
      (x.size(0) > 1 && x.numel() / x.size(0) < kFewestElements))
    return false;
  const Epilogue& e = n.epilogue;
  // Stock refuses a mix of dtypes, but for float32 parameters of the norm.
  const auto fits = [&](const OptionalTensor& t, bool is_slope) {
    return !given(t) ||
           (is_plain(*t) && t->dim() == 1 && t->is_contiguous() &&
            (t->numel() == x.size(1) || (is_slope && t->numel() == 1)) &&
            (t->scalar_type() == x.scalar_type() || (!is_slope && t->scalar_type() == at::kFloat)));
  };
  if (given(e.norm_weight) && given(e.norm_bias) && e.norm_weight->dtype() != e.norm_bias->dtype())
    return false;
  return fits(e.norm_weight, false) && fits(e.norm_bias, false) && fits(e.slope, true) &&
         given(e.slope) == (e.activation == "prelu");
}

// Gives each value the mean of its group.
void average_groups(float* values, int64_t channels, int64_t size) {
  for (float* group = values; size > 1 && group < values + channels; group += size)
    std::fill_n(group, size, std::accumulate(group, group + size, 0.0) / size);
}

// Each channel gets its group's.
Statistics group_statistics(const cpu::Rows& sample, int64_t pixels, int64_t size) {
  const int64_t channels = sample.stride;
  Statistics s = batch_statistics(sample, pixels);
  const ChannelValues own = s.mean;
  average_groups(s.mean.data(), channels, size);
  for (int64_t c = 0; c < channels; ++c)
    s.variance[c] += (own[c] - s.mean[c]) * (own[c] - s.mean[c]);
  average_groups(s.variance.data(), channels, size);
  return s;
}

// Undefined if a sample's squares overflow, which stock may sum in double.
at::Tensor normalize_samples(const SampleNorm& n, Emitter& emit, std::vector<Statistics>* kept) {
  INTEL_EXT_RECORD("normalize_samples");
  const at::Tensor& x = n.input;
  at::Tensor out = empty_channels_last(x.sizes(), x.scalar_type(), emit);
  const bool stands =
      emit.launch([tail = BoundEpilogue(kSampleNorm, {{}, n.epilogue, {}}, out, 1, emit).get(),
                   from = static_cast<const char*>(x.const_data_ptr()), batch = x.size(0),
                   pixels = x.numel() / x.size(0) / x.size(1), bytes = x.nbytes() / x.size(0),
                   size = n.group_channels(), kept] {
        Tail own = tail;
        for (int64_t i = 0; i < batch; ++i) {
          const cpu::Rows sample = {from + i * bytes, tail.epilogue.out.dtype, tail.channels};
          Statistics s = group_statistics(sample, pixels, size);
          if (!std::ranges::all_of(s.variance, [](float v) { return std::isfinite(v); }))
            return false;
          own.mean.data = s.mean.data(), own.variance.data = s.variance.data();
          own.epilogue.out.data = static_cast<char*>(tail.epilogue.out.data) + i * bytes;
          kernels().epilogue(sample, pixels, tail.channels, own.folded(), threads());
          if (kept) kept->push_back(std::move(s));
        }
        return true;
      });
  return stands ? out : at::Tensor();
}

struct SampleNormState : NodeState {
  int64_t groups;
  double eps;
  const Activation* activation;
  ActivationArgs args;
  std::vector<Statistics> statistics;  // none if the twin ran

  SampleNorm with(const variable_list& t) const {
    return {t[0],
            groups,
            {{},
             {},
             t[1],
             t[2],
             eps,
             {},
             activation->name,
             at::ArrayRef<double>(args.data(), activation->arity),
             t[3],
             {}}};
  }
};

// Of the input, the weight, the bias and the slope. Nothing if a weight is too near zero.
std::optional<variable_list> sample_gradients(const SampleNormState& s, const SampleNorm& n,
                                              const at::Tensor& given_gradient, bool is_spare) {
  const Epilogue& e = n.epilogue;
  const int64_t channels = n.input.size(1), size = n.group_channels();
  const ChannelValues gain(channels, e.norm_weight, 1), offset(channels, e.norm_bias, 0),
      slopes(channels, e.slope, 0);
  // The kernel takes a group's mean gradient off before it scales, so that is divided by the
  // weight.
  if (size > 1 && std::any_of(gain.begin(), gain.begin() + channels,
                              [](float w) { return !(std::abs(w) > 1e-12f); }))
    return {};
  INTEL_EXT_RECORD("sample_norm_gradient");
  const at::Tensor input = to_channels_last(n.input), gradient = to_channels_last(given_gradient);
  const at::Tensor out = is_spare || !gradient.is_same(given_gradient)
                             ? gradient
                             : empty_channels_last(input.sizes(), input.scalar_type());
  std::array<ChannelValues, 3> totals;
  totals.fill(ChannelValues(channels));
  for (int64_t i = 0; i < input.size(0); ++i) {
    const auto& [mean, variance] = s.statistics[i];
    ChannelValues scale(channels), shift(channels), level(channels), tilt(channels);
    kernels().fold_norm({mean.data(), variance.data(), gain.data(), offset.data(), float(s.eps)},
                        channels, scale.data(), shift.data());
    cpu::TailGradient pass = gradient_pass(gradient[i], channels, *s.activation, s.args);
    pass.input = input[i].const_data_ptr();
    pass.saved = s.activation->kernel == cpu::Activation::none ? nullptr : pass.input;
    pass.scale = scale.data(), pass.shift = shift.data();
    pass.slope = slopes.data(), pass.mean = mean.data();
    const auto [sums, products, slope_sums] = run_and_sum(pass);
    for (int64_t c = 0; c < channels; ++c) {
      const double inverse = 1 / std::sqrt(variance[c] + s.eps);
      level[c] = (size > 1 ? gain[c] : 1.0) * sums[c] / pass.shape.rows;
      tilt[c] = -inverse * inverse * scale[c] * products[c] / pass.shape.rows;
      totals[0][c] += products[c] * inverse, totals[1][c] += sums[c], totals[2][c] += slope_sums[c];
    }
    average_groups(level.data(), channels, size);
    average_groups(tilt.data(), channels, size);
    for (int64_t c = 0; size > 1 && c < channels; ++c) level[c] /= gain[c];
    pass.terms[0] = scale.data(), pass.terms[1] = tilt.data(), pass.terms[2] = level.data();
    pass.out = out[i].mutable_data_ptr();
    run(pass);
  }
  return variable_list{out, totals[0].tensor(), totals[1].tensor(), totals[2].tensor()};
}

}  // namespace

struct SampleNormNode : torch::autograd::Function<SampleNormNode> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const OptionalTensor& weight, const OptionalTensor& bias,
                            const OptionalTensor& slope, const SampleNorm* n) {
    const NodeScope scope;
    const at::AutoDispatchBelowADInplaceOrView below;
    keep_gradients_undefined(context);
    auto& s =
        NodeState::make<SampleNormState>(context, {true, given(weight), given(bias), given(slope)});
    s.groups = n->groups, s.eps = n->epilogue.norm_eps;
    s.activation = &find_activation(kSampleNorm, n->epilogue.activation);
    s.args = s.activation->with(n->epilogue.activation_args);
    const at::Tensor none;
    context->save_for_backward(
        {input, weight.value_or(none), bias.value_or(none), slope.value_or(none)});
    at::Tensor out = normalize_samples(*n, Emitter::at_once(), &s.statistics);
    if (out.defined()) return out;
    s.statistics.clear();
    return sample_norm_twin(*n).clone();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    variable_list results(5);
    if (!gradients[0].defined()) return results;
    const NodeScope scope;
    const auto& s = NodeState::of<SampleNormState>(context);
    const variable_list saved = context->get_saved_variables();
    if (is_first_order(gradients[0]) && !s.statistics.empty()) {
      const at::AutoDispatchBelowADInplaceOrView below;
      if (const auto found =
              sample_gradients(s, s.with(saved), gradients[0], is_spare(gradients[0]))) {
        for (int i = 0; i < 4; ++i) results[i] = s.wants(context, i) ? (*found)[i] : at::Tensor();
        return results;
      }
    }
    differentiate_again(context, s, saved, gradients[0], results,
                        [&](const variable_list& t) { return sample_norm_twin(s.with(t)); });
    return results;
  }
};

namespace {

OptionalTensor sample_norm_row(Emitter& emit, const at::Tensor& input, int64_t groups,
                               const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                               std::string_view activation, at::ArrayRef<double> args,
                               const OptionalTensor& slope) {
  const SampleNorm n = {
      input, groups, {{}, {}, weight, bias, eps, {}, activation, args, slope, {}}};
  if (!fits_sample_kernels(n)) return {};
  return present(normalize_samples(n, emit, nullptr));
}

at::Tensor sample_norm(const at::Tensor& input, int64_t groups, const OptionalTensor& weight,
                       const OptionalTensor& bias, double eps, std::string_view activation,
                       at::ArrayRef<double> args, const OptionalTensor& slope) {
  TORCH_CHECK(input.defined(), kSampleNorm, ": expected an input, but got None");
  TORCH_CHECK(args.size() <= find_activation(kSampleNorm, activation).arity &&
                  given(slope) == (activation == "prelu"),
              kSampleNorm, ": the arguments do not fit the activation '", activation, "'");
  const SampleNorm n = {
      input, groups, {{}, {}, weight, bias, eps, {}, activation, args, slope, {}}};
  if (!fits_sample_kernels(n)) return sample_norm_twin(n);
  // Stock saves no bias, and a copy of InstanceNorm's weight. So they may be written to.
  const auto kept = [](const OptionalTensor& t) {
    return given(t) ? t->clone() : OptionalTensor();
  };
  return SampleNormNode::apply(input, groups ? present(weight) : kept(weight), kept(bias),
                               present(slope), &n);
}

const Row kSampleNormRow = {kSampleNorm, sample_norm_row};

}  // namespace

TORCH_LIBRARY_FRAGMENT(intel_ext, m) {
  m.def(
      "sample_norm(Tensor input, int groups, Tensor? weight=None, Tensor? bias=None, "
      "float eps=1e-05, str activation=\"none\", float[] activation_args=[], Tensor? slope=None) "
      "-> Tensor");
  m.impl("sample_norm",
         torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(sample_norm)));
}

}  // namespace intel_ext::ops
