#include "ops/bound_epilogue.h"

#include <algorithm>

#include "ops/activations.h"
#include "ops/host.h"
#include "ops/layout.h"

namespace intel_ext::ops {
namespace {

void copy_floats(const at::Tensor& values, float* to) {
  kernels().convert(to, cpu::Dtype::f32, values.expect_contiguous()->const_data_ptr(),
                    dtype_of(values), values.numel(), cpu::Dtype::f32);
}

// The tensor's own floats where it has them, else a copy in `spare`.
const float* as_floats(const OptionalTensor& values, float* spare) {
  if (!given(values)) return nullptr;
  if (values->scalar_type() == at::kFloat && values->is_contiguous()) {
    return values->const_data_ptr<float>();
  }
  copy_floats(*values, spare);
  return spare;
}

}  // namespace

BoundEpilogue::BoundEpilogue(const char* op, const Layer& layer, const at::Tensor& out,
                             int64_t channel_axis)
    : channels_(out.size(channel_axis)) {
  const Epilogue& e = layer.epilogue;
  const int64_t padded = channels_ + cpu::kChannelPadding;
  per_channel_.reset(new float[padded * (given(e.norm_mean) ? 7 : 3)]);
  const auto array = [&](int index) { return per_channel_.get() + index * padded; };
  float* scale = array(0);
  float* shift = array(1);
  float* slope = array(2);

  std::fill_n(scale, padded, 1.f);
  std::fill_n(shift, padded, 0.f);
  if (given(layer.operands.bias)) copy_floats(*layer.operands.bias, shift);
  if (given(e.norm_mean)) {
    kernels().fold_norm({as_floats(e.norm_mean, array(3)), as_floats(e.norm_var, array(4)),
                         as_floats(e.norm_weight, array(5)), as_floats(e.norm_bias, array(6)),
                         static_cast<float>(e.norm_eps)},
                        channels_, scale, shift);
  }
  if (given(e.slope)) {
    copy_floats(*e.slope, slope);
    std::fill(slope + e.slope->numel(), slope + padded, float{slope[0]});
  }

  const Activation& activation = find_activation(op, e.activation);
  const ActivationArgs args = activation.with(e.activation_args);
  epilogue_ = {scale,
               shift,
               slope,
               bind_residual(e.before, out, channel_axis, before_),
               bind_residual(e.after, out, channel_axis, after_),
               e.after_op == "mul",
               activation.kernel,
               static_cast<float>(args[0]),
               static_cast<float>(args[1]),
               {out.mutable_data_ptr(), dtype_of(out), channels_}};
}

cpu::Rows BoundEpilogue::bind_residual(const OptionalTensor& residual, const at::Tensor& out,
                                       int64_t channel_axis, at::Tensor& kept) const {
  if (!given(residual)) return {};
  kept = residual->sizes() == out.sizes() ? *residual : residual->expand(out.sizes());
  bool same_rows = channels_ == 1 || kept.stride(channel_axis) == 1;
  for (int64_t axis = 0; axis < kept.dim(); ++axis) {
    same_rows &= axis == channel_axis || kept.size(axis) == 1 || kept.stride(axis) == 0;
  }
  if (!same_rows)
    kept = channel_axis == kept.dim() - 1 ? kept.contiguous() : to_channels_last(kept);
  return {kept.const_data_ptr(), dtype_of(kept), same_rows ? 0 : channels_};
}

void BoundEpilogue::apply(const at::Tensor& sums) const {
  kernels().epilogue({sums.const_data_ptr(), dtype_of(sums), channels_}, sums.numel() / channels_,
                     channels_, epilogue_, threads());
}

}  // namespace intel_ext::ops
