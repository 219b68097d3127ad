// Several linear layers on one input, with one start of the threads and one transposing of that
// input. Their weights are read where they lie.

#include "cpu/stage.h"

#include "cpu/table.h"
#include "ops/bound_epilogue.h"
#include "ops/cpu_ops.h"
#include "ops/host.h"
#include "ops/plain_calls.h"
#include "ops/route.h"

namespace intel_ext::ops {
namespace {

// Takes each layer's arguments in turn. In place of a residual there may be the number of an
// earlier layer, for its result.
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

const Row kStageRow = {"program::linear_stage", Emit(linear_stage)};

}  // namespace
}  // namespace intel_ext::ops
