// A quantized layer in stock ops: everything is rounded, and then computed in floats.

#include <ATen/ops/bitwise_and.h>
#include <ATen/ops/bitwise_right_shift.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/floor_divide.h>
#include <ATen/ops/remainder.h>

#include "cpu/quantized.h"
#include "ops/quantized/call.h"
#include "ops/twins.h"

namespace intel_ext::ops {
namespace {

// [panel][x][output]... to [output][x]..., for all of the weight's outputs or for some.
at::Tensor by_output(const at::Tensor& panels, const QuantizedWeight& w,
                     const OptionalTensor& rows) {
  if (given(rows)) {
    return panels.transpose(1, 2).index(c10::List<OptionalTensor>(
        {at::floor_divide(*rows, cpu::kPanelOutputs), at::remainder(*rows, cpu::kPanelOutputs)}));
  }
  const at::Tensor grouped = panels.transpose(1, 2).flatten(0, 1).unflatten(0, {w.groups, -1});
  return grouped.narrow(1, 0, w.shape[0] / w.groups).flatten(0, 1);
}

at::Tensor levels_of(const QuantizedWeight& w, const OptionalTensor& rows) {
  at::Tensor quads = by_output(w.levels, w, rows);
  if (given(w.zero))
    quads = at::cat({at::bitwise_and(quads, 15), at::bitwise_right_shift(quads, 4)}, 2);
  return quads.flatten(1).narrow(1, 0, w.length());
}

at::Tensor to_levels(const at::Tensor& x, const at::Tensor& scale, const at::Tensor& zero) {
  return x.mul(scale.reciprocal()).add(zero).round().clamp(0, 255);
}

at::Tensor on_grid(const at::Tensor& x, const at::Tensor& grid) {
  return to_levels(x.to(at::kFloat), grid.select(0, 0), grid.select(0, 1));
}

at::Tensor rounded_input(const QuantizedLayer& q) {
  constexpr double kLeastScale = 1e-36;
  if (q.input.scalar_type() == at::kByte) return off_grid(q.input, *q.input_grid);
  const at::Tensor x = q.input.to(at::kFloat);
  if (q.is_linear()) linear_shape({x, stand_in_weight(q.weight.shape, at::kFloat), {}});
  if (q.rounding == "static")
    return off_grid(on_grid(given(q.smoothing) ? x.mul(*q.smoothing) : x, *q.input_grid),
                    *q.input_grid);
  if (q.rounding == "dynamic") {
    const at::Tensor sizes = x.abs();
    const at::Tensor is_outlier = sizes.gt(sizes.mean(-1, true).mul(cpu::kOutlierFactor));
    const at::Tensor rest = x.masked_fill(is_outlier, 0);
    const at::Tensor low = rest.amin(-1, true).neg().clamp_min(0),
                     high = rest.amax(-1, true).clamp_min(0);
    const at::Tensor scale = high.div(255).add(low.div(255)).clamp_min(kLeastScale);
    const at::Tensor zero = low.div(scale).round();
    return x.where(is_outlier, to_levels(x, scale, zero).sub(zero).mul(scale));
  }
  if (q.rounding == "none") return x;
  const int64_t inputs = q.weight.shape[1], blocks = (inputs - 1) / cpu::kBlockInputs + 1;
  const at::Tensor cut = at::constant_pad_nd(x, {0, blocks * cpu::kBlockInputs - inputs})
                             .unflatten(-1, {blocks, cpu::kBlockInputs});
  const at::Tensor scale = cut.abs()
                               .amax(-1, true)
                               .mul(1.f / (given(q.weight.zero) ? 127 : 32767))
                               .clamp_min(kLeastScale);
  return cut.mul(scale.reciprocal()).round().mul(scale).flatten(-2).narrow(-1, 0, inputs);
}

at::Tensor in_weight_shape(const at::Tensor& matrix, at::IntArrayRef shape) {
  at::DimVector taps_first(shape.slice(2));
  taps_first.push_back(shape[1]);
  // An axis of one element must not leave strides that look channels-last.
  const at::Tensor weight = matrix.unflatten(1, taps_first).movedim(-1, 1);
  return weight.flatten().contiguous().view_symint(weight.sym_sizes());
}

}  // namespace

at::Tensor off_grid(const at::Tensor& levels, const at::Tensor& grid) {
  return levels.to(at::kFloat).sub(grid.select(0, 1)).mul(grid.select(0, 0));
}

at::Tensor plain_levels(const QuantizedWeight& w) {
  return in_weight_shape(levels_of(w, {}), w.shape);
}

at::Tensor dequantize(const QuantizedWeight& w, const OptionalTensor& rows) {
  if (OptionalTensor quick = dequantize_cpu(Emitter::at_once(), w, rows)) return *quick;
  // Indexing would take negative rows, and those that pad the last panel.
  if (given(rows)) rows->new_empty({1}).expand(w.shape[0]).index_select(0, *rows);
  at::Tensor values = levels_of(w, rows).to(at::kFloat);
  if (!w.group_size) {
    values = values.mul((given(rows) ? w.scale.index_select(0, *rows) : w.scale).unsqueeze(1));
  } else {
    const auto spread = [&](const at::Tensor& t) {
      const at::Tensor each = by_output(t, w, rows).to(at::kFloat).unsqueeze(2);
      return each.expand({-1, -1, std::min(w.group_size, w.length())})
          .flatten(1)
          .narrow(1, 0, w.length());
    };
    values = (given(w.zero) ? values.sub(spread(*w.zero)) : values).mul(spread(w.scale));
  }
  return in_weight_shape(values, w.shape);
}

at::Tensor quantized_twin(const QuantizedLayer& q) {
  check_quantization(q);
  const at::ScalarType dtype = given(q.out_grid) ? at::kFloat : q.float_dtype();
  Layer layer = {{rounded_input(q), dequantize(q.weight), q.bias}, q.epilogue, {at::kFloat, dtype}};
  if (given(q.before_grid)) layer.epilogue.before = off_grid(*q.epilogue.before, *q.before_grid);
  const at::Tensor y = q.is_linear() ? linear_twin(layer) : convolution_twin(layer, q.geometry);
  return given(q.out_grid) ? on_grid(y, *q.out_grid).to(at::kByte) : y;
}

}  // namespace intel_ext::ops
