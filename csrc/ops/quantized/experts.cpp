// intel_ext::quantized_experts, whose twin runs a quantized layer for each matrix that is chosen.

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/tensor.h>
#include <torch/library.h>

#include <map>

#include "ops/host.h"
#include "ops/quantized/call.h"
#include "ops/table.h"

namespace intel_ext::ops {
namespace {

QuantizedExperts gather_experts(const at::Tensor& input, const at::Tensor& choices,
                                const at::Tensor& weight, const at::Tensor& scale,
                                const OptionalTensor& zero, at::IntArrayRef shape,
                                int64_t group_size, int64_t experts, std::string_view rounding) {
  QuantizedExperts e = {{}, choices};
  e.layer.input = input;
  e.layer.weight = {weight, scale, zero, shape, group_size, experts};
  e.layer.rounding = rounding;
  return e;
}

at::Tensor experts_twin(const QuantizedExperts& e) {
  check_experts(e);
  const QuantizedWeight& w = e.layer.weight;
  const at::Tensor& input = e.layer.input;
  const at::Tensor choices = e.choices.cpu().contiguous();
  std::map<int64_t, std::vector<int64_t>> rows;
  for (int64_t i = 0; i < choices.numel(); ++i)
    rows[choices.const_data_ptr<int64_t>()[i]].push_back(i);

  at::Tensor out = input.new_empty({input.size(0), e.outputs()});
  const int64_t shape[] = {e.outputs(), w.shape[1]}, panels = w.levels.size(0) / w.groups;
  for (const auto& [choice, own] : rows) {
    TORCH_CHECK_INDEX(0 <= choice && choice < w.groups, kQuantizedExperts, ": there is no expert ",
                      choice, " among ", w.groups);
    const auto part = [first = choice * panels, panels](const OptionalTensor& t) {
      return given(t) ? t->narrow(0, first, panels) : at::Tensor();
    };
    const at::Tensor index = at::tensor(own).to(input.device());
    QuantizedLayer one = e.layer;
    one.input = input.index_select(0, index);
    one.weight = {part(w.levels), part(w.scale), part(w.zero), shape, w.group_size};
    out.index_copy_(0, index, quantized_layer(one));
  }
  return out;
}

// Every matrix times every row, of which the chosen results are kept.
at::Tensor for_capture(const QuantizedExperts& e) {
  check_experts(e);
  const at::Tensor all = e.layer.input.to(at::kFloat).matmul(dequantize(e.layer.weight).t());
  return all.unflatten(1, {-1, e.outputs()})
      .take_along_dim(e.choices.unsqueeze(1).unsqueeze(2), 1)
      .squeeze(1)
      .to(e.layer.input.scalar_type());
}

template <class>
struct ExpertsKernels;

template <class... Args>
struct ExpertsKernels<QuantizedExperts(Args...)> {
  static OptionalTensor row(Emitter& emit, Args... args) {
    return experts_cpu(gather_experts(args...), emit);
  }
  static at::Tensor twin(Args... args) { return experts_twin(gather_experts(args...)); }
  static at::Tensor cpu(Args... args) {
    const OptionalTensor result = row(Emitter::at_once(), args...);
    return result ? *result : twin(args...);
  }
  static at::Tensor meta(Args... args) {
    const QuantizedExperts e = gather_experts(args...);
    check_experts(e);
    return e.layer.input.new_empty_symint({e.layer.input.sym_size(0), e.outputs()});
  }
  static at::Tensor autograd(c10::DispatchKeySet keys, Args... args) {
    static const auto op = c10::Dispatcher::singleton()
                               .findSchemaOrThrow(kQuantizedExperts, "")
                               .typed<decltype(cpu)>();
    const at::Tensor input = gather_experts(args...).layer.input;
    // The twin reads the choices, which a graph that is being captured does not have.
    if (needs_gradient(at::TensorList(input)) && !at::isTensorSubclassLike(input))
      return twin(args...);
    if (needs_gradient(at::TensorList(input))) return for_capture(gather_experts(args...));
    const at::AutoDispatchBelowADInplaceOrView below;
    return op.redispatch(keys & c10::after_ADInplaceOrView_keyset, args...);
  }
};
using Experts = ExpertsKernels<decltype(gather_experts)>;

const Row kExpertsRow = {kQuantizedExperts, Experts::row};

}  // namespace

TORCH_LIBRARY_FRAGMENT(intel_ext, m) {
  using c10::DispatchKey;
  m.def("quantized_experts(Tensor input, Tensor choices, " INTEL_EXT_WEIGHT_SCHEMA
        "int experts, str rounding) -> Tensor");
  m.impl("quantized_experts", torch::dispatch(DispatchKey::CPU, TORCH_FN(Experts::cpu)));
  m.impl("quantized_experts", torch::dispatch(DispatchKey::Meta, TORCH_FN(Experts::meta)));
  m.impl("quantized_experts",
         torch::dispatch(DispatchKey::CompositeExplicitAutograd, TORCH_FN(Experts::twin)));
  m.impl("quantized_experts", torch::dispatch(DispatchKey::Autograd, TORCH_FN(Experts::autograd)));
}

}  // namespace intel_ext::ops
