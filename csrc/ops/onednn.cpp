#include "ops/onednn.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "cpu/isa.h"
#include "cpu/table.h"
#include "runtime/weight_cache.h"

namespace intel_ext::ops::onednn {
namespace {

c10::IValue call(const char* name, torch::jit::Stack arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(arguments);
  return std::move(arguments.back());
}

bool has_bf16_instructions() {
#if defined(__x86_64__)
  // oneDNN also accepts bf16 on plain AVX-512, where it is slower than fp32.
  return std::ranges::any_of(cpu::targets(), [](const cpu::Target& target) {
    return target.automatic && target.supported && target.kernels->native_bf16;
  });
#else
  return true;
#endif
}

at::Tensor reordered(const Layer& layer, int64_t groups, const char* op, torch::jit::Stack rest) {
  const at::ScalarType dtype = layer.compute_dtype();
  const at::Tensor& weight = layer.operands.weight;
  return prepared_weight(
      weight, {Form::Kind::onednn, dtype, nullptr, groups}, layer.policy.prepack, [&] {
        // oneDNN's glue asks for a mutable pointer, which would mark the weight itself as written.
        rest.insert(rest.begin(), weight.to(dtype, /*non_blocking=*/false, /*copy=*/true,
                                            at::MemoryFormat::Contiguous));
        return call(op, std::move(rest)).toTensor();
      });
}

c10::IValue no_scalars() { return c10::List<std::optional<at::Scalar>>(); }

}  // namespace

bool computes_natively(at::ScalarType dtype) {
  if (!at::hasMKLDNN() || !at::globalContext().userEnabledMkldnn()) return false;
  static const bool bf16 =
      call("mkldnn::_is_mkldnn_bf16_supported", {}).toBool() && has_bf16_instructions();
  static const bool fp16 = call("mkldnn::_is_mkldnn_fp16_supported", {}).toBool();
  return dtype == at::kFloat || (dtype == at::kBFloat16 && bf16) || (dtype == at::kHalf && fp16);
}

at::Tensor fused_linear(const at::Tensor& rows, const at::Tensor& weight,
                        const OptionalTensor& bias, const Activation& a) {
  return call("mkldnn::_linear_pointwise", {rows, weight, bias, a.name, no_scalars(), a.algorithm})
      .toTensor();
}

at::Tensor fused_convolution(const at::Tensor& input, const at::Tensor& weight,
                             const OptionalTensor& bias, int64_t groups, const ConvolutionShape& s,
                             const Activation& a) {
  const at::IntArrayRef padding = s.leading, stride = s.stride, dilation = s.dilation;
  return call("mkldnn::_convolution_pointwise", {input, weight, bias, padding, stride, dilation,
                                                 groups, a.name, no_scalars(), a.algorithm})
      .toTensor();
}

at::Tensor linear(const Layer& layer, const at::Tensor& rows) {
  const at::Tensor weight = reordered(layer, 1, "mkldnn::_reorder_linear_weight", {rows.size(0)});
  return fused_linear(rows.to(layer.compute_dtype()), weight, {}, {"none", ""});
}

at::Tensor convolution(const Layer& layer, const at::Tensor& input, int64_t groups,
                       const ConvolutionShape& s) {
  const at::IntArrayRef padding = s.leading, stride = s.stride, dilation = s.dilation;
  const at::Tensor weight = reordered(layer, groups, "mkldnn::_reorder_convolution_weight",
                                      {padding, stride, dilation, groups, input.sizes()});
  return fused_convolution(input.to(layer.compute_dtype()), weight, {}, groups, s, {"none", ""});
}

}  // namespace intel_ext::ops::onednn
