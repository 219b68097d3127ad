// The schemas of the quantized ops, which may only grow, and their kernels for each dispatch key.

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "ops/quantized/call.h"
#include "ops/table.h"

namespace intel_ext::ops {
namespace {

using Optional = const OptionalTensor&;

QuantizedLayer gather(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& scale,
                      Optional zero, at::IntArrayRef shape, int64_t group_size,
                      std::string_view rounding, Optional bias, Optional input_grid,
                      Optional smoothing, Optional before_grid, Optional out_grid,
                      at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                      int64_t groups, bool channels_last, Optional mean, Optional variance,
                      Optional norm_weight, Optional norm_bias, double eps, Optional before,
                      std::string_view activation, at::ArrayRef<double> args, Optional slope,
                      Optional after, std::string_view after_op,
                      std::optional<at::ScalarType> out_dtype) {
  static constexpr int64_t kNoOutputPadding = 0;
  return {input,
          {weight, scale, zero, shape, group_size, groups},
          bias,
          rounding,
          input_grid,
          smoothing,
          before_grid,
          out_grid,
          {stride, padding, dilation, false, kNoOutputPadding, groups, channels_last},
          {mean, variance, norm_weight, norm_bias, eps, before, activation, args, slope, after,
           after_op},
          out_dtype};
}

// The op's kernels, each with the arguments of its schema.
template <class>
struct QuantizedKernels;

template <class... Args>
struct QuantizedKernels<QuantizedLayer(Args...)> {
  static at::Tensor cpu(Args... args) { return quantized_cpu(gather(args...), Emitter::at_once()); }
  static at::Tensor twin(Args... args) { return quantized_twin(gather(args...)); }
  static const auto& handle() {
    static const auto op =
        c10::Dispatcher::singleton().findSchemaOrThrow(kQuantizedLayer, "").typed<decltype(cpu)>();
    return op;
  }
  static at::Tensor autograd(c10::DispatchKeySet keys, Args... args) {
    const QuantizedLayer q = gather(args...);
    if (needs_gradient(Layer{{q.input, {}, q.bias}, q.epilogue, {}}))
      return quantized_with_gradient(q);
    const at::AutoDispatchBelowADInplaceOrView below;
    return handle().redispatch(keys & c10::after_ADInplaceOrView_keyset, args...);
  }
  static OptionalTensor row(Emitter& emit, Args... args) {
    return quantized_cpu(gather(args...), emit);
  }
};
using Quantized = QuantizedKernels<decltype(gather)>;

const Row kQuantizedRow = {kQuantizedLayer, Quantized::row};

QuantizedWeight checked_weight(const QuantizedWeight& weight, Optional rows) {
  constexpr const char* kOp = "intel_ext::dequantize";
  check_weight(kOp, weight);
  TORCH_CHECK(!given(rows) || (rows->dim() == 1 && weight.groups == 1), kOp,
              ": expected 'rows' to have one dimension, and the weight one group");
  return weight;
}

at::Tensor dequantize_op(const at::Tensor& levels, const at::Tensor& scale, Optional zero,
                         at::IntArrayRef shape, int64_t group_size, int64_t groups, Optional rows) {
  return dequantize(checked_weight({levels, scale, zero, shape, group_size, groups}, rows), rows);
}

OptionalTensor dequantize_row(Emitter& emit, const at::Tensor& levels, const at::Tensor& scale,
                              Optional zero, at::IntArrayRef shape, int64_t group_size,
                              int64_t groups, Optional rows) {
  return dequantize_cpu(
      emit, checked_weight({levels, scale, zero, shape, group_size, groups}, rows), rows);
}

const Row kDequantizeRow = {"intel_ext::dequantize", dequantize_row};

}  // namespace

at::Tensor quantized_layer(const QuantizedLayer& q) {
  const auto& [w, g, e] = std::tie(q.weight, q.geometry, q.epilogue);
  return Quantized::handle().call(
      q.input, w.levels, w.scale, w.zero, w.shape, w.group_size, q.rounding, q.bias, q.input_grid,
      q.smoothing, q.before_grid, q.out_grid, g.stride, g.padding, g.dilation, g.groups,
      g.channels_last, e.norm_mean, e.norm_var, e.norm_weight, e.norm_bias, e.norm_eps, e.before,
      e.activation, e.activation_args, e.slope, e.after, e.after_op, q.out_dtype);
}

TORCH_LIBRARY_FRAGMENT(intel_ext, m) {
  using c10::DispatchKey;
  m.def("quantized_layer(Tensor input, " INTEL_EXT_WEIGHT_SCHEMA
        "str rounding, Tensor? bias=None, Tensor? input_grid=None, Tensor? smoothing=None, "
        "Tensor? before_grid=None, Tensor? out_grid=None, int[] stride=[1], int[] padding=[0], "
        "int[] dilation=[1], int groups=1, bool channels_last=False, " INTEL_EXT_EPILOGUE_SCHEMA
        "ScalarType? out_dtype=None) -> Tensor",
        {at::Tag::pt2_compliant_tag});
  m.impl("quantized_layer", torch::dispatch(DispatchKey::CPU, TORCH_FN(Quantized::cpu)));
  m.impl("quantized_layer",
         torch::dispatch(DispatchKey::CompositeExplicitAutograd, TORCH_FN(Quantized::twin)));
  m.impl("quantized_layer", torch::dispatch(DispatchKey::Autograd, TORCH_FN(Quantized::autograd)));
  m.def("dequantize(" INTEL_EXT_WEIGHT_SCHEMA "int groups=1, Tensor? rows=None) -> Tensor",
        {at::Tag::pt2_compliant_tag});
  m.impl("dequantize",
         torch::dispatch(DispatchKey::CompositeImplicitAutograd, TORCH_FN(dequantize_op)));
}

}  // namespace intel_ext::ops
