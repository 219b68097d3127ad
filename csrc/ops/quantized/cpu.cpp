// A quantized layer on the CPU kernels.

#include <cmath>

#include "cpu/quantized.h"
#include "cpu/table.h"
#include "ops/amx.h"
#include "ops/bound_epilogue.h"
#include "ops/host.h"
#include "ops/layout.h"
#include "ops/linear_stage.h"
#include "ops/packed_layer.h"
#include "ops/proofs.h"
#include "ops/quantized/call.h"
#include "runtime/memory.h"
#include "runtime/weight_cache.h"

namespace intel_ext::ops {
namespace {

template <class T>
const T* data_of(const OptionalTensor& t) {
  return given(t) ? static_cast<const T*>(t->const_data_ptr()) : nullptr;
}

// In a step, since it reads the values.
const cpu::Grid* checked(const cpu::Grid* grid) {
  TORCH_CHECK_VALUE(!grid || (std::isnormal(grid->scale) && grid->scale > 0 && 0 <= grid->zero &&
                              grid->zero <= 255 && grid->zero == std::round(grid->zero)),
                    kQuantizedLayer,
                    ": expected a grid of a positive scale and a whole number up to 255, but got ",
                    grid->scale, " and ", grid->zero);
  return grid;
}

bool fits_kernels(const QuantizedLayer& q, const Layer& layer, at::SymIntArrayRef result) {
  prove_quads();
  uses_library_tile(cpu::Operands::bytes);  // which sets it up
  bool fits = has_kernels(q.float_dtype()) &&
              (q.weight.group_size || q.weight.length() <= cpu::kMostIntegerInputs);
  const auto check = [&](const char* name, const at::Tensor& t) {
    TORCH_CHECK(is_within_storage(t), kQuantizedLayer, ": '", name,
                "' needs more bytes than its storage has");
  };
  layer.for_each_tensor([&](std::string_view name, const at::Tensor& t) {
    const bool bytes = t.scalar_type() == at::kByte &&
                       (name == "input" || (name == "before" && given(q.before_grid)));
    fits = fits && t.numel() > 0 && (bytes || has_kernels(t.scalar_type()));
    if (name == "before" || name == "after") fits = fits && broadcasts_to(t.sym_sizes(), result);
    check(name.data(), t);
  });
  for (const OptionalTensor& t :
       {OptionalTensor(q.weight.levels), OptionalTensor(q.weight.scale), q.weight.zero,
        q.input_grid, q.smoothing, q.before_grid, q.out_grid}) {
    if (!given(t)) continue;
    fits = fits && t->is_contiguous();
    check("weight or grid", *t);
  }
  return fits;
}

void round_input(const cpu::Rounding& rounding, Emitter& emit) {
  emit.launch([rounding] {
    checked(rounding.grid);
    TORCH_CHECK_VALUE(kernels().round_to_bytes(rounding, threads()), kQuantizedLayer,
                      ": the input has NaN or infinity, which a static int8 layer cannot hold");
  });
}

at::Tensor survey_of(const QuantizedWeight& w, const cpu::IntegerWeight& weight, Emitter& emit) {
  const Form form = {.kind = Form::Kind::survey,
                     .dtype = at::kChar,
                     .groups = w.groups,
                     .sizes = {weight.outputs, weight.length}};
  return emit.weight(w.levels, form, true, [&] {
    at::Tensor found = empty_bytes(sizeof(cpu::Survey) + w.shape[0] * sizeof(int32_t));
    kernels().survey(weight, static_cast<cpu::Survey*>(found.mutable_data_ptr()));
    return found;
  });
}

// Completes `c`, which has the input and its grid, and runs it. `sums` may have been made already.
void launch_integers(const QuantizedLayer& q, cpu::IntegerConvolution c, const Tail& tail,
                     const at::Tensor& sums, Emitter& emit) {
  const QuantizedWeight& w = q.weight;
  c.weight = {data_of<int8_t>(w.levels), w.groups, w.shape[0] / w.groups, w.length()};
  c.weight_scales = data_of<float>(w.scale);
  c.before_grid = data_of<cpu::Grid>(q.before_grid);
  c.out_grid = data_of<cpu::Grid>(q.out_grid);
  at::Tensor survey;
  if (!sums.defined()) {
    survey = survey_of(w, c.weight, emit);
  } else {
    // The zero has been taken off, so the sum of each output's levels does not count.
    c.sums = data_of<float>(sums);
    survey = emit.result({w.shape[0] + 1}, at::kInt);
    emit.launch([to = survey.mutable_data_ptr<int32_t>(), count = survey.numel()] {
      std::fill_n(to, count, 0);
    });
  }
  c.survey = data_of<cpu::Survey>(survey);
  emit.launch([c, tail] {
    for (const cpu::Grid* grid : {c.outliers ? nullptr : c.grid, c.before_grid, c.out_grid})
      checked(grid);
    kernels().integer_convolution(c, tail.folded(), threads());
  });
}

void integer_linear(const QuantizedLayer& q, const at::Tensor& rows, const Tail& tail,
                    Emitter& emit) {
  const int64_t count = rows.size(0), inputs = rows.size(1);
  const bool dynamic = q.rounding == "dynamic";
  const at::Tensor grids = dynamic ? emit.result({count, 2}, at::kFloat) : *q.input_grid;
  const cpu::Grid* grid = dynamic ? nullptr : data_of<cpu::Grid>(grids);
  at::Tensor bytes = rows, lists;
  if (dynamic) lists = emit.result({count, cpu::most_outliers(inputs), 2}, at::kInt);
  const auto outliers = dynamic ? static_cast<cpu::Outlier*>(lists.mutable_data_ptr()) : nullptr;
  if (rows.scalar_type() != at::kByte) {
    // Rows a power of two apart would share the cache's sets.
    const int64_t stride = inputs + (inputs % 512 == 0 ? 64 : 0);
    bytes = emit.result({count, inputs}, {stride, 1}, at::kByte);
    round_input({rows_of(rows), count, inputs, data_of<float>(q.smoothing),
                 bytes.mutable_data_ptr<uint8_t>(), stride, grid,
                 dynamic ? static_cast<cpu::Grid*>(grids.mutable_data_ptr()) : nullptr, outliers},
                emit);
  }
  cpu::IntegerConvolution c = {};
  c.input = data_of<uint8_t>(bytes);
  c.batch = 1;
  c.width = {count, count, 1, 1, 0, 1, bytes.stride(0)};
  c.grid = data_of<cpu::Grid>(grids);
  c.outliers = outliers;
  launch_integers(q, c, tail, {}, emit);
}

// The sums of the levels' products, or undefined unless Winograd's floats are faster than bytes.
at::Tensor winograd_sums(const QuantizedLayer& q, const at::Tensor& bytes,
                         const ConvolutionShape& shape, at::IntArrayRef sizes, Emitter& emit) {
  // Bytes are half again as fast as 16-bit integers, and the floats take two more passes.
  constexpr double kBytesOverShorts = 1.5, kMargin = 1.2;
  if (uses_library_tile(cpu::Operands::bytes)) return {};
  const QuantizedWeight& w = q.weight;
  cpu::Convolution c = describe_convolution(bytes, w.shape, sizes, shape, w.groups, at::kFloat);
  c.input_dtype = cpu::Dtype::f32;
  c.winograd = true;
  const double rate = kernels().integer_rate() ? kernels().integer_rate() : 1.45;
  if (kernels().winograd_gain(c) < std::max(1.0, rate * kBytesOverShorts * kMargin)) return {};

  INTEL_EXT_RECORD("winograd_sums");
  const at::Tensor levels = emit.result(bytes.sizes(), bytes.strides(), at::kFloat);
  emit.launch([from = data_of<uint8_t>(bytes), to = levels.mutable_data_ptr<float>(),
               count = bytes.numel(), grid = data_of<cpu::Grid>(q.input_grid)] {
    share_bytes(count, [&, zero = checked(grid)->zero](int64_t first, int64_t end) {
      std::transform(from + first, from + end, to + first, [zero](uint8_t b) { return b - zero; });
    });
  });
  c.input = levels.const_data_ptr();
  at::Tensor sums = empty_channels_last(sizes, at::kFloat, emit);
  run_packed(c, BoundEpilogue(kQuantizedLayer, {}, sums, 1, emit).get(), w.levels, true,
             [&](void* to) { pack_weight(c.filter, plain_levels(w).to(at::kFloat), to); }, emit,
             {.kind = {}, .dtype = {}, .sizes = {w.shape[0], w.shape[1], w.length()}});
  return sums;
}

void integer_convolution(const QuantizedLayer& q, const ConvolutionShape& shape,
                         const at::Tensor& out, const Tail& tail, Emitter& emit) {
  at::Tensor bytes = to_channels_last(shape.batched ? q.input : q.input.unsqueeze(0), emit);
  cpu::IntegerConvolution c = {};
  c.grid = data_of<cpu::Grid>(q.input_grid);
  if (bytes.scalar_type() != at::kByte) {
    const at::Tensor floats =
        std::exchange(bytes, empty_channels_last(bytes.sizes(), at::kByte, emit));
    round_input({{floats.const_data_ptr(), dtype_of(floats), 0},
                 1,
                 floats.numel(),
                 nullptr,
                 bytes.mutable_data_ptr<uint8_t>(),
                 0,
                 c.grid},
                emit);
  }
  const auto axis = [&](int64_t i, int64_t stride) -> cpu::Axis {
    if (i < 0) return {};
    return {bytes.size(i + 2),
            out.size(i + 2),
            q.weight.shape[i + 2],
            shape.stride[i],
            shape.leading[i],
            shape.dilation[i],
            stride};
  };
  c.input = data_of<uint8_t>(bytes);
  c.batch = bytes.size(0);
  c.batch_stride = bytes.numel() / c.batch;
  c.width = axis(shape.axes - 1, bytes.size(1));
  c.height = axis(shape.axes - 2, bytes.size(1) * c.width.input);
  launch_integers(q, c, tail, winograd_sums(q, bytes, shape, out.sizes(), emit), emit);
}

cpu::WeightOnlyLinear weight_only(const QuantizedLayer& q, const at::Tensor& rows) {
  const QuantizedWeight& w = q.weight;
  return {rows_of(rows),
          rows.size(0),
          w.shape[1],
          w.shape[0] / w.groups,
          data_of<uint8_t>(w.levels),
          given(w.zero) ? 4 : 8,
          data_of<uint16_t>(w.scale),
          dtype_of(w.scale),
          data_of<uint8_t>(w.zero),
          w.group_size,
          q.rounding == "blocks",
          nullptr,
          w.groups};
}

void weight_only_linear(const QuantizedLayer& q, const at::Tensor& rows, const Tail& tail,
                        Emitter& emit) {
  if (emit.held_back) return emit.held_back->add(weight_only(q, rows), tail);
  emit.launch([linear = weight_only(q, rows), tail] {
    const cpu::Epilogue epilogue = tail.folded();
    kernels().weight_only_linear({1, &linear, &epilogue}, threads());
  });
}

}  // namespace

OptionalTensor experts_cpu(const QuantizedExperts& e, Emitter& emit) {
  check_experts(e);
  const QuantizedLayer& q = e.layer;
  const at::Tensor weight = stand_in_weight({e.outputs(), q.weight.shape[1]}, at::kFloat);
  const Layer layer = {{q.input, weight, {}}, {}, {at::kFloat, q.float_dtype()}};
  if (!fits_kernels(q, layer, {}) || !is_plain_index(e.choices)) return {};
  at::Tensor out = emit.result({q.input.size(0), e.outputs()}, q.float_dtype());
  const at::Tensor rows = as_rows(q.input, emit);
  cpu::WeightOnlyLinear linear = weight_only(q, rows);
  linear.choices = data_of<int64_t>(e.choices);
  const BoundEpilogue epilogue(kQuantizedExperts, layer, out, 1, emit);
  emit.launch([linear, tail = epilogue.get()] {
    for (const int64_t choice : std::span(linear.choices, linear.rows)) {
      TORCH_CHECK_INDEX(0 <= choice && choice < linear.matrices, kQuantizedExperts,
                        ": there is no expert ", choice, " among ", linear.matrices);
    }
    const cpu::Epilogue folded = tail.folded();
    kernels().weight_only_linear({1, &linear, &folded}, threads());
  });
  return out;
}

at::Tensor quantized_cpu(const QuantizedLayer& q, Emitter& emit) {
  check_quantization(q);
  const at::Tensor weight = stand_in_weight(q.weight.shape, at::kFloat);
  const Layer layer = {{q.input, weight, q.bias}, q.epilogue, {at::kFloat, q.float_dtype()}};
  // The input may be bytes, which a float layer's may not.
  const Layer of_floats = {{weight, weight, q.bias}, layer.epilogue, layer.policy};
  const at::ScalarType dtype = given(q.out_grid) ? at::kByte : q.float_dtype();

  if (q.is_linear()) {
    const at::SymDimVector shape = linear_shape(layer.operands);
    check_layer(kQuantizedLayer, of_floats, shape, shape.size() - 1);
    if (!fits_kernels(q, layer, shape)) return emit.once(), quantized_twin(q);
    at::Tensor out = emit.result(c10::asIntArrayRefUnchecked(shape), dtype);
    (q.weight.group_size ? weight_only_linear : integer_linear)(
        q, as_rows(q.input, emit),
        BoundEpilogue(kQuantizedLayer, layer, out, out.dim() - 1, emit).get(), emit);
    return out;
  }

  const ConvolutionShape shape = convolution_shape(layer.operands, q.geometry);
  check_layer(kQuantizedLayer, of_floats, shape.result, shape.channel_axis());
  if (!fits_kernels(q, layer, shape.result)) return emit.once(), quantized_twin(q);
  at::DimVector sizes(c10::asIntArrayRefUnchecked(shape.result));
  if (!shape.batched) sizes.insert(sizes.begin(), 1);
  at::Tensor out = empty_channels_last(sizes, dtype, emit);
  integer_convolution(q, shape, out, BoundEpilogue(kQuantizedLayer, layer, out, 1, emit).get(),
                      emit);
  if (!result_is_channels_last(layer.operands, q.geometry)) out = to_channels_first(out, emit);
  return shape.batched ? out : out.squeeze(0);
}

}  // namespace intel_ext::ops
