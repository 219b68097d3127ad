#include "ops/bound_epilogue.h"

#include "cpu/stage.h"
#include "cpu/table.h"
#include "ops/activations.h"
#include "ops/host.h"
#include "ops/layout.h"

namespace intel_ext::ops {

cpu::Epilogue Tail::folded(int64_t place) const {
  const cpu::Kernels& k = kernels();
  thread_local std::vector<float> places[cpu::kMostInStage];
  // Filling these anew would take longer than a small model's layer, for a vocabulary's outputs.
  thread_local std::vector<float> ones[cpu::kMostInStage], zeros[cpu::kMostInStage];
  const auto constants = [](std::vector<float>& kept, size_t count, float value) {
    kept.resize(std::max(kept.size(), count), value);
    return kept.data();
  };
  std::vector<float>& floats = places[place];
  const int64_t padded = channels + cpu::kChannelPadding;
  floats.resize(std::max<size_t>(floats.size(), padded * (mean.data ? 7 : 3)));
  const auto array = [&, first = floats.data()](int index) { return first + index * padded; };
  const auto copy = [&](const cpu::Rows& values, int index, int64_t count) {
    k.convert(array(index), cpu::Dtype::f32, values.data, values.dtype, count, cpu::Dtype::f32);
    return array(index);
  };
  const auto as_floats = [&](const cpu::Rows& values, int spare) -> const float* {
    if (values.dtype == cpu::Dtype::f32) return static_cast<const float*>(values.data);
    return copy(values, spare, channels);
  };

  cpu::Epilogue e = epilogue;
  e.scale = array(0);
  e.shift = array(1);
  e.slope = array(2);
  if (mean.data) {
    std::fill(array(0) + channels, array(1), 1.f);
  } else {
    e.scale = constants(ones[place], padded, 1);
  }
  if (mean.data || bias.data) {
    std::fill(array(1) + (bias.data ? channels : 0), array(2), 0.f);
  } else {
    e.shift = constants(zeros[place], padded, 0);
  }
  if (bias.data) copy(bias, 1, channels);
  if (mean.data) {
    k.fold_norm({as_floats(mean, 3), as_floats(variance, 4), as_floats(norm_weight, 5),
                 as_floats(norm_bias, 6), epsilon},
                channels, array(0), array(1));
  }
  if (slope.data) {
    const int64_t count = shares_slope ? 1 : channels;
    const float first = *copy(slope, 2, count);
    std::fill(array(2) + count, array(3), first);
  }
  return e;
}

BoundEpilogue::BoundEpilogue(const char* op, const Layer& layer, const at::Tensor& out,
                             int64_t channel_axis, Emitter& emit)
    : emit_(emit) {
  const Epilogue& e = layer.epilogue;
  const int64_t channels = out.size(channel_axis);
  const Activation& activation = find_activation(op, e.activation);
  const ActivationArgs args = activation.with(e.activation_args);
  tail_ = {{.before = bind_residual(e.before, out, channel_axis),
            .after = bind_residual(e.after, out, channel_axis),
            .multiply_after = e.after_op == "mul",
            .activation = activation.kernel,
            .alpha = static_cast<float>(args[0]),
            .beta = static_cast<float>(args[1]),
            .out = {out.mutable_data_ptr(), dtype_of(out), channels}},
           channels,
           bind_values(layer.operands.bias),
           bind_values(e.norm_mean),
           bind_values(e.norm_var),
           bind_values(e.norm_weight),
           bind_values(e.norm_bias),
           bind_values(e.slope),
           given(e.slope) && e.slope->numel() == 1,
           static_cast<float>(e.norm_eps)};
}

cpu::Rows BoundEpilogue::bind_values(const OptionalTensor& values) {
  if (!given(values)) return {};
  const at::Tensor& dense =
      values->is_contiguous()
          ? *values
          : kept_.emplace_back(emit_.view_or_copy(values->contiguous(), *values));
  return {dense.const_data_ptr(), dtype_of(dense)};
}

cpu::Rows BoundEpilogue::bind_residual(const OptionalTensor& residual, const at::Tensor& out,
                                       int64_t channel_axis) {
  if (!given(residual)) return {};
  const int64_t channels = out.size(channel_axis);
  at::Tensor& kept = kept_.emplace_back(
      residual->sizes() == out.sizes() ? *residual : residual->expand(out.sizes()));
  bool same_rows = channels == 1 || kept.stride(channel_axis) == 1;
  for (int64_t axis = 0; axis < kept.dim(); ++axis) {
    same_rows &= axis == channel_axis || kept.size(axis) == 1 || kept.stride(axis) == 0;
  }
  if (const int64_t apart = channel_axis == 1 ? pixel_stride(kept) : 0; apart && !same_rows)
    return {kept.const_data_ptr(), dtype_of(kept), apart};
  if (!same_rows)
    kept = channel_axis == kept.dim() - 1 ? emit_.view_or_copy(kept.contiguous(), kept)
                                          : to_channels_last(kept, emit_);
  return {kept.const_data_ptr(), dtype_of(kept), same_rows ? 0 : channels};
}

void BoundEpilogue::apply(const at::Tensor& sums) const {
  kernels().epilogue({sums.const_data_ptr(), dtype_of(sums), tail_.channels},
                     sums.numel() / tail_.channels, tail_.channels, tail_.folded(), threads());
}

}  // namespace intel_ext::ops
