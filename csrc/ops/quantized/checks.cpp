// Argument checks for what a quantized layer has beyond a float one.

#include <ATen/EmptyTensor.h>

#include "cpu/quantized.h"
#include "ops/quantized/call.h"

namespace intel_ext::ops {
namespace {

void check_tensor(const char* op, const char* name, const at::Tensor& t, at::ScalarType dtype,
                  at::IntArrayRef shape, c10::Device device) {
  TORCH_CHECK(t.defined() && t.layout() == at::kStrided && !t.is_nested(), op, ": expected '", name,
              "' to be a dense tensor");
  TORCH_CHECK(t.scalar_type() == dtype && t.sym_sizes() == c10::fromIntArrayRefSlow(shape), op,
              ": expected '", name, "' to be ", dtype, " of shape ", shape, ", but got ",
              t.scalar_type(), " of shape ", t.sym_sizes());
  TORCH_CHECK(t.device() == device, op, ": expected '", name, "' on ", device, ", but got ",
              t.device());
}

int64_t pieces(int64_t total, int64_t size) { return (total + size - 1) / size; }

}  // namespace

at::Tensor stand_in_weight(at::IntArrayRef shape, at::ScalarType dtype) {
  return at::detail::empty_strided_cpu(shape, at::DimVector(shape.size(), 0), dtype);
}

void check_weight(const char* op, const QuantizedWeight& w) {
  double elements = 1;
  for (const int64_t size : w.shape) elements *= size > 0 ? size : INFINITY;
  TORCH_CHECK(2 <= w.shape.size() && w.shape.size() <= 4 && elements < 0x1p48, op,
              ": expected the shape of a linear layer's or a 1-D or 2-D convolution's weight, "
              "but got ",
              w.shape);
  TORCH_CHECK(w.groups > 0 && w.shape[0] % w.groups == 0, op, ": groups=", w.groups,
              " does not fit a weight of shape ", w.shape);
  TORCH_CHECK(w.group_size >= 0 && w.group_size < (int64_t{1} << 48) &&
                  w.group_size % cpu::kBlockInputs == 0,
              op, ": expected group_size to be 0 or a multiple of 32, but got ", w.group_size);
  TORCH_CHECK(!w.group_size || w.shape.size() == 2, op,
              ": only a linear layer's weight may have a group_size");
  TORCH_CHECK(!given(w.zero) || w.group_size, op, ": a 4-bit weight needs a group_size");
  TORCH_CHECK(w.levels.defined(), op, ": expected a weight, but got None");

  const c10::Device device = w.levels.device();
  const int64_t panels = w.groups * pieces(w.shape[0] / w.groups, cpu::kPanelOutputs);
  const int64_t quads = pieces(w.length(), cpu::kBlockInputs) * (given(w.zero) ? 4 : 8);
  check_tensor(op, "weight", w.levels, given(w.zero) ? at::kByte : at::kChar,
               {panels, quads, cpu::kPanelOutputs, 4}, device);
  if (!w.group_size)
    return check_tensor(op, "weight_scale", w.scale, at::kFloat, w.shape[0], device);
  const at::DimVector grouped = {panels, pieces(w.length(), w.group_size), cpu::kPanelOutputs};
  const bool is_half = w.scale.defined() && w.scale.scalar_type() == at::kHalf;
  check_tensor(op, "weight_scale", w.scale, is_half ? at::kHalf : at::kBFloat16, grouped, device);
  if (given(w.zero)) check_tensor(op, "weight_zero", *w.zero, at::kByte, grouped, device);
}

void check_quantization(const QuantizedLayer& q) {
  const char* op = kQuantizedLayer;
  check_weight(op, q.weight);
  TORCH_CHECK(q.weight.groups == 1 || !q.is_linear(), op, ": groups=", q.weight.groups,
              " does not fit a weight of shape ", q.weight.shape);
  TORCH_CHECK(q.input.defined() && q.input.layout() == at::kStrided && !q.input.is_nested(), op,
              ": expected a dense input");
  const c10::Device device = q.input.device();
  TORCH_CHECK(q.weight.levels.device() == device, op, ": expected 'weight' on the input's device, ",
              device, ", but got ", q.weight.levels.device());

  const bool is_static = q.rounding == "static", by_output = is_static || q.rounding == "dynamic";
  TORCH_CHECK_VALUE(by_output || q.rounding == "blocks" || q.rounding == "none", op,
                    ": expected rounding to be 'static', 'dynamic', 'blocks' or 'none', but got '",
                    q.rounding, "'");
  TORCH_CHECK(by_output == !q.weight.group_size, op, ": rounding '", q.rounding,
              by_output ? "' takes no group_size" : "' needs a group_size");
  TORCH_CHECK(is_static || q.is_linear(), op, ": a convolution needs static rounding");
  TORCH_CHECK(is_static == given(q.input_grid), op,
              ": static rounding needs an input_grid, and no other takes one");
  for (const auto& [name, grid] : {std::pair{"input_grid", &q.input_grid},
                                   {"before_grid", &q.before_grid},
                                   {"out_grid", &q.out_grid}}) {
    if (!given(*grid)) continue;
    TORCH_CHECK(is_static, op, ": only static rounding takes '", name, "'");
    check_tensor(op, name, **grid, at::kFloat, 2, device);
  }
  const bool takes_bytes = is_static && !given(q.smoothing);
  TORCH_CHECK(q.input.is_floating_point() || (takes_bytes && q.input.scalar_type() == at::kByte),
              op, ": expected an input of floats", takes_bytes ? " or uint8" : "", ", but got ",
              q.input.scalar_type());
  if (given(q.smoothing)) {
    TORCH_CHECK(is_static && q.is_linear(), op, ": only a static linear layer takes 'smoothing'");
    check_tensor(op, "smoothing", *q.smoothing, at::kFloat, q.weight.shape[1], device);
  }
  const OptionalTensor& before = q.epilogue.before;
  TORCH_CHECK(!given(q.before_grid) || (given(before) && before->scalar_type() == at::kByte), op,
              ": a before_grid needs a 'before' of uint8");
}

void check_experts(const QuantizedExperts& e) {
  const char* op = kQuantizedExperts;
  const QuantizedLayer& q = e.layer;
  check_weight(op, q.weight);
  TORCH_CHECK(q.is_linear() && q.weight.group_size, op, ": expected matrices with a group_size");
  TORCH_CHECK_VALUE(q.rounding == "blocks" || q.rounding == "none", op,
                    ": expected rounding to be 'blocks' or 'none', but got '", q.rounding, "'");
  TORCH_CHECK(q.input.defined() && q.input.is_floating_point() && q.input.dim() == 2 &&
                  q.input.sym_size(1) == q.weight.shape[1],
              op, ": expected rows of ", q.weight.shape[1], " floats");
  TORCH_CHECK(e.choices.defined() && e.choices.scalar_type() == at::kLong && e.choices.dim() == 1 &&
                  e.choices.sym_size(0) == q.input.sym_size(0),
              op, ": expected 'choices' to have an int64 for each row");
  TORCH_CHECK(
      q.input.device() == q.weight.levels.device() && q.input.device() == e.choices.device(), op,
      ": expected all tensors on one device");
}

}  // namespace intel_ext::ops
