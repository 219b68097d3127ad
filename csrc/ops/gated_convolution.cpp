// The end of squeeze-and-excite: a pointwise convolution multiplies its input by each image's gate
// as it reads it, so the product is never written out.

#include "ops/checks.h"
#include "ops/cpu_ops.h"
#include "ops/layout.h"
#include "ops/plain_calls.h"

namespace intel_ext::ops {
namespace {

bool is_gate_of(const at::Tensor& gate, const at::Tensor& images) {
  return has_channels_last_strides(images) &&
         gate.sizes() == at::IntArrayRef{images.size(0), images.size(1), 1, 1} &&
         gate.is_contiguous() && gate.scalar_type() == at::kFloat &&
         images.scalar_type() == at::kFloat;
}

// Takes the convolution's arguments, with one factor for its input, and then the other. Returns its
// result, and a stand-in for the product.
bool gated_convolution(Emitter& emit, Stack& stack) {
  if (!stack[0].isTensor() || !stack.back().isTensor()) return false;
  if (stack[0].toTensor().numel() < stack.back().toTensor().numel())
    std::swap(stack[0], stack.back());
  const at::Tensor gate = torch::jit::pop(stack).toTensor();
  at::Tensor out;
  const auto convolve = [&](const Layer& layer, const Geometry& geometry) {
    const at::Tensor& weight = layer.operands.weight;
    const auto sizes = sizes_on_our_kernel(layer, geometry);
    const auto is = [](int64_t value) { return [value](int64_t x) { return x == value; }; };
    if (!sizes || layer.compute_dtype() != at::kFloat || geometry.groups != 1 ||
        geometry.transposed || !std::ranges::all_of(weight.sizes().slice(2), is(1)) ||
        !std::ranges::all_of(geometry.stride, is(1)) ||
        !std::ranges::all_of(geometry.padding, is(0))) {
      return false;
    }
    INTEL_EXT_RECORD_LAYER(kConvolution, c10::ArrayRef(stack));
    out = empty_channels_last(*sizes, layer.result_dtype(), emit);
    convolve_into(out, layer, geometry, emit, gate.const_data_ptr<float>());
    return true;
  };
  if (!is_gate_of(gate, stack[0].toTensor()) || !with_convolution(emit, stack, convolve))
    return false;
  stack = {std::move(out), stack[0]};
  return true;
}

const Row kGatedRow = {"program::gated_convolution", Emit(gated_convolution)};

}  // namespace
}  // namespace intel_ext::ops
