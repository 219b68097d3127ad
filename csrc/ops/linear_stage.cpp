#include "ops/linear_stage.h"

#include "cpu/table.h"
#include "ops/cpu_ops.h"
#include "ops/host.h"
#include "ops/plain_calls.h"
#include "ops/quantized/call.h"
#include "ops/route.h"

namespace intel_ext::ops {
namespace {

// Of float layers, whose weights are read where they lie.
bool linear_stage(Emitter& emit, Stack& stack) {
  const int64_t count = stack.size() / kLinearArguments;
  const at::Tensor& input = stack.at(0).toTensor();
  if (count > cpu::kMostInStage || !input.is_contiguous()) return false;
  std::array<cpu::Linear, cpu::kMostInStage> layers = {};
  std::array<Tail, cpu::kMostInStage> tails;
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

    const size_t i = results.size();
    const cpu::Linear& l = layers[i] =
        linear_in_place(layer, as_rows(input), layer.operands.weight);
    if (l.method != cpu::Method::direct || l.compute != layers[0].compute ||
        l.weight.dtype != layers[0].weight.dtype)
      return false;
    results.push_back(emit.result(c10::asIntArrayRefUnchecked(shape), layer.result_dtype()));
    tails[i] = BoundEpilogue(kLinear, layer, results[i], shape.size() - 1, emit).get();
    return true;
  };
  bool is_chained = false, are_as_wide = true;
  for (int64_t i = 0; i < count; ++i) {
    const std::span<c10::IValue> arguments(&stack[i * kLinearArguments], kLinearArguments);
    for (const size_t residual : kLinearResiduals) {
      if (!arguments[residual].isInt()) continue;
      arguments[residual] = results[arguments[residual].toInt()];
      is_chained = true;
    }
    if (!with_linear(emit, c10::ArrayRef(arguments.data(), arguments.size()), add)) return false;
    are_as_wide &= layers[i].outputs == layers[0].outputs;
  }
  if (is_chained && !are_as_wide) return false;

  for (int64_t i = 0; i < count; ++i) {
    INTEL_EXT_RECORD_LAYER(kLinear,
                           c10::ArrayRef(stack).slice(i * kLinearArguments, kLinearArguments));
  }
  emit.launch([count, layers, tails, is_chained] {
    cpu::Epilogue epilogues[cpu::kMostInStage];
    for (int64_t i = 0; i < count; ++i) epilogues[i] = tails[i].folded(i);
    kernels().linear_stage({count, layers.data(), epilogues, is_chained}, threads());
  });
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
    bool is_chained = false, are_as_wide = true;
    for (const Emit& member : members) {
      const size_t i = results.size();
      Stack own(stack.begin() + i * each, stack.begin() + (i + 1) * each);
      for (c10::IValue& operand : own) {
        if (operand.isInt()) operand = results[operand.toInt()], is_chained = true;
      }
      INTEL_EXT_RECORD_LAYER(kQuantizedLayer, own);
      emit.held_back = &held;
      const bool is_taken = member(emit, own);
      emit.held_back = nullptr;
      // Any other work might read a result that is not yet made.
      if (!is_taken || held.count != int64_t(i) + 1 || emit.has_worked() ||
          held.layers[i].bits != held.layers[0].bits)
        return false;
      are_as_wide &= held.layers[i].outputs == held.layers[0].outputs;
      results.push_back(std::move(own[0]));
    }
    if (is_chained && !are_as_wide) return false;
    emit.launch([held, is_chained] {
      cpu::Epilogue epilogues[cpu::kMostInStage];
      for (int64_t i = 0; i < held.count; ++i) epilogues[i] = held.tails[i].folded(i);
      kernels().weight_only_linear({held.count, held.layers.data(), epilogues, is_chained},
                                   threads());
    });
    stack = std::move(results);
    return true;
  };
}

}  // namespace intel_ext::ops
