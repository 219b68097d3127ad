// intel_ext::add_norm: a residual add, and LayerNorm or RMSNorm along the last axis of the sum.

#include <ATen/ops/layer_norm.h>
#include <ATen/ops/rms_norm.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include "ops/device/devices.h"

namespace intel_ext::ops {
namespace {

std::tuple<at::Tensor, at::Tensor> add_norm(const at::Tensor& input, const at::Tensor& residual,
                                            const OptionalTensor& weight,
                                            const OptionalTensor& bias, double eps, bool rms) {
  TORCH_CHECK(input.dim() > 0 && !(rms && given(bias)),
              "intel_ext::add_norm: expected an input with an axis, and no bias for RMSNorm");
  const at::ScalarType dtype = c10::promoteTypes(input.scalar_type(), residual.scalar_type());
  const auto fits = [&](const OptionalTensor& t, bool is_row) {
    return !given(t) ||
           (has_device_kernels(*t) && t->device() == input.device() && t->is_contiguous() &&
            t->sizes() == input.sizes().slice(is_row ? input.dim() - 1 : 0) &&
            (!is_row || t->scalar_type() == dtype) &&
            !(t->requires_grad() && c10::GradMode::is_enabled()));
  };
  // Autocast has stock normalize in fp32.
  if (!fits(input, false) || !fits(residual, false) || !fits(weight, true) || !fits(bias, true) ||
      (dtype != at::kFloat && autocast_dtype({input, input, {}}))) {
    const at::Tensor sum = input.add(residual);
    const c10::SymInt columns = sum.sym_size(-1);
    return {rms ? at::rms_norm_symint(sum, columns, weight, eps)
                : at::layer_norm_symint(sum, columns, weight, bias, eps),
            sum};
  }
  const at::Tensor out = input.new_empty(input.sizes(), input.options().dtype(dtype)),
                   sum = out.new_empty(input.sizes());
  cuda::AddNorm n = {input.numel() / input.size(-1),
                     input.size(-1),
                     false,
                     values_of(input),
                     values_of(residual),
                     values_of(weight),
                     values_of(bias),
                     values_of(sum),
                     values_of(out),
                     float(eps),
                     rms};
  n.packed = can_pack(n.columns, {n.input, n.residual, n.sum, n.out});
  launch_on_device(n, input);
  return {out, sum};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(intel_ext, m) {
  m.def(
      "add_norm(Tensor input, Tensor residual, Tensor? weight=None, Tensor? bias=None, "
      "float eps=1e-05, bool rms=False) -> (Tensor normalized, Tensor sum)",
      {at::Tag::pt2_compliant_tag});
  m.impl("add_norm",
         torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(add_norm)));
}

}  // namespace intel_ext::ops
