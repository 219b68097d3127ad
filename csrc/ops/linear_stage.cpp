#include "ops/linear_stage.h"

#include "cpu/table.h"
#include "ops/cpu_ops.h"
#include "ops/host.h"
#include "ops/plain_calls.h"
#include "ops/quantized/call.h"
#include "ops/route.h"

namespace intel_ext::ops {
namespace {

// Chained layers must have as many outputs.
template <class Step>
bool widths_fit(const Gathered<Step>& s) {
  return !s.is_chained || std::ranges::count(s.layers.begin(), s.layers.begin() + s.count,
                                             s.layers[0].outputs, &Step::outputs) == s.count;
}

template <auto kKernel, class Step>
void launch_stage(Emitter& emit, const Gathered<Step>& s) {
  emit.launch([s] {
    cpu::Epilogue epilogues[cpu::kMostInStage];
    for (int64_t i = 0; i < s.count; ++i) epilogues[i] = s.tails[i].folded(i);
    (kernels().*kKernel)({s.count, s.layers.data(), epilogues, s.is_chained}, threads());
  });
}

// Of float layers, whose weights are read where they lie.
bool linear_stage(Emitter& emit, Stack& stack) {
  const int64_t count = stack.size() / kLinearArguments;
  const at::Tensor& input = stack.at(0).toTensor();
  if (count > cpu::kMostInStage || !input.is_contiguous()) return false;
  Gathered<cpu::Linear> stage;
  c10::SmallVector<at::Tensor, cpu::kMostInStage> results;

  const auto add = [&](const Layer& layer) {
    const at::SymDimVector shape = linear_shape(layer.operands);
    check_layer(kLinear, layer, shape, shape.size() - 1);
    // So that the epilogue needs no copy of anything.
    bool is_dense = true;
    layer.for_each_tensor([&](const char*, const at::Tensor& t) { is_dense &= t.is_contiguous(); });
    for (const OptionalTensor* residual : {&layer.epilogue.before, &layer.epilogue.after})
      is_dense &= !given(*residual) || (*residual)->sym_sizes() == at::SymIntArrayRef(shape);
    if (!is_dense || !has_kernels(kLinear, layer) || linear_route(layer) != Route::ours ||
        packs_weight(layer))
      return false;

    const cpu::Linear l = linear_in_place(layer, as_rows(input), layer.operands.weight);
    const cpu::Linear& first = stage.count ? stage.layers[0] : l;
    if (l.method != cpu::Method::direct || l.compute != first.compute ||
        l.weight.dtype != first.weight.dtype)
      return false;
    results.push_back(emit.result(c10::asIntArrayRefUnchecked(shape), layer.result_dtype()));
    stage.add(l, BoundEpilogue(kLinear, layer, results.back(), shape.size() - 1, emit).get());
    return true;
  };
  for (int64_t i = 0; i < count; ++i) {
    const std::span<c10::IValue> arguments(&stack[i * kLinearArguments], kLinearArguments);
    for (const size_t residual : kLinearResiduals) {
      if (!arguments[residual].isInt()) continue;
      arguments[residual] = results[arguments[residual].toInt()];
      stage.is_chained = true;
    }
    if (!with_linear(emit, c10::ArrayRef(arguments.data(), arguments.size()), add)) return false;
  }
  if (!widths_fit(stage)) return false;

  for (int64_t i = 0; i < count; ++i) {
    INTEL_EXT_RECORD_LAYER(kLinear,
                           c10::ArrayRef(stack).slice(i * kLinearArguments, kLinearArguments));
  }
  launch_stage<&cpu::Kernels::linear_stage>(emit, stage);
  stack.assign(results.begin(), results.end());
  return true;
}

const Row kStageRow = {kLinearStage, Emit(linear_stage)};

}  // namespace

Emit weight_only_stage(std::vector<Emit> members) {
  return [members](Emitter& emit, Stack& stack) {
    if (!stack.at(0).toTensor().is_contiguous()) return false;
    const size_t each = stack.size() / members.size();
    HeldBack held;
    Stack results;
    for (const Emit& member : members) {
      const size_t i = results.size();
      Stack own(stack.begin() + i * each, stack.begin() + (i + 1) * each);
      for (c10::IValue& operand : own) {
        if (operand.isInt()) operand = results[operand.toInt()], held.is_chained = true;
      }
      INTEL_EXT_RECORD_LAYER(kQuantizedLayer, own);
      emit.held_back = &held;
      const bool is_taken = member(emit, own);
      emit.held_back = nullptr;
      // Any other work might read a result that is not yet made.
      if (!is_taken || held.count != int64_t(i) + 1 || emit.has_worked() ||
          held.layers[i].bits != held.layers[0].bits)
        return false;
      results.push_back(std::move(own[0]));
    }
    if (!widths_fit(held)) return false;
    launch_stage<&cpu::Kernels::weight_only_linear>(emit, held);
    stack = std::move(results);
    return true;
  };
}

}  // namespace intel_ext::ops
