#include "ops/bound_epilogue.h"

#include "ops/activations.h"
#include "ops/host.h"
#include "ops/layout.h"

namespace intel_ext::ops {

BoundEpilogue::BoundEpilogue(const char* op, const Layer& layer, const at::Tensor& out,
                             int64_t channel_axis) {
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
      values->is_contiguous() ? *values : kept_.emplace_back(values->contiguous());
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
  if (!same_rows)
    kept = channel_axis == kept.dim() - 1 ? kept.contiguous() : to_channels_last(kept);
  return {kept.const_data_ptr(), dtype_of(kept), same_rows ? 0 : channels};
}

void BoundEpilogue::apply(const at::Tensor& sums) const {
  launch(
      {Sums{{sums.const_data_ptr(), dtype_of(sums), tail_.channels}, sums.numel() / tail_.channels},
       tail_});
}

}  // namespace intel_ext::ops
