#include "ops/packed_layer.h"

#include "cpu/table.h"
#include "ops/host.h"
#include "ops/layout.h"
#include "ops/route.h"
#include "runtime/memory.h"
#include "runtime/weight_cache.h"

namespace intel_ext::ops {

void pack_weight(const cpu::Filter& filter, const at::Tensor& weight, void* to) {
  const bool channels_last = !weight.is_contiguous() && is_dense_channels_last(weight);
  const at::Tensor dense = channels_last ? weight : weight.contiguous();
  kernels().pack(filter, {dense.const_data_ptr(), dtype_of(dense), channels_last}, to, threads());
}

cpu::Convolution describe_convolution(const at::Tensor& input, at::IntArrayRef weight_sizes,
                                      at::IntArrayRef sizes, const ConvolutionShape& shape,
                                      int64_t groups, at::ScalarType compute) {
  const auto axis = [&](int64_t i) -> cpu::Axis {
    if (i < 0) return {};
    return {input.size(i + 2), sizes[i + 2],      weight_sizes[i + 2], shape.stride[i],
            shape.leading[i],  shape.dilation[i], input.stride(i + 2)};
  };
  const cpu::Axis depth = axis(shape.axes - 3), width = axis(shape.axes - 1);
  const bool needs_panels =
      shape.axes == 3 || std::max(width.stride, width.dilation) > cpu::kFarApart;
  return {
      .input = input.const_data_ptr(),
      .input_dtype = dtype_of(input),
      .batch = sizes[0] * depth.output,
      .batch_stride = input.stride(0),
      .height = axis(shape.axes - 2),
      .width = width,
      .filter = {groups, weight_sizes[1], weight_sizes[0] / groups,
                 c10::multiply_integers(weight_sizes.slice(2)), dtype_of(compute), needs_panels},
      .packed = nullptr,
      .depth = depth};
}

void run_packed(cpu::Convolution c, const Tail& tail, const at::Tensor& weight, bool keep,
                c10::function_ref<void(void*)> pack, Emitter& emit, const Form& variant) {
  using enum cpu::Method;
  const cpu::Kernels& k = kernels();
  const cpu::Filter& f = c.filter;
  keep = keep && can_be_watched(weight);
  c.winograd &= !has_faster_tile(f.compute);
  if (const auto scaling = integer_scaling(dtype_of(weight), f.compute, keep))
    c.method = k.choose_for_convolution(c, *scaling);

  const auto room = [&](int64_t bytes) {
    return keep ? empty_bytes(bytes) : empty_result({bytes}, at::kByte);
  };
  const auto make_panels = [&] {
    at::Tensor panels = room(k.packed_bytes(f));
    pack(panels.mutable_data_ptr());
    return panels;
  };
  // Integers are marked by their dtype. Weights that they do not suit become `otherwise`.
  const auto scale = [&](const at::Tensor& panels, const at::Tensor& otherwise) {
    const at::Tensor scaled = room(k.scaled_bytes(f, c.method));
    const bool suits =
        k.scale_weights(f, c.method, panels.const_data_ptr(), scaled.mutable_data_ptr(), threads());
    return suits ? scaled.view(at::kShort) : otherwise;
  };
  const auto prepare = [&](Form::Kind kind, c10::function_ref<at::Tensor()> make) {
    const Form form = {
        kind,         scalar_type_of(f.compute), &k, f.groups, f.needs_panels, variant.sizes,
        variant.phase};
    return emit.weight(weight, form, keep, make);
  };

  at::Tensor panels, scaled;
  if (c.method == int16) {
    scaled = panels = prepare(Form::Kind::int16, [&] {
      const at::Tensor floats = make_panels();
      return scale(floats, floats);
    });
  } else {
    panels = prepare(Form::Kind::panels, make_panels);
    if (c.method == int16_winograd)
      scaled = prepare(Form::Kind::transformed, [&] { return scale(panels, empty_bytes(0)); });
  }
  if (!scaled.defined() || scaled.scalar_type() != at::kShort) c.method = direct;
  if (c.method != direct) c.scaled = scaled.const_data_ptr();
  if (c.method != int16) c.packed = panels.const_data_ptr();
  const auto launch = [&] {
    return emit.launch([c, tail] {
      last_method() = kernels().convolution(c, tail.folded(), threads());
      return last_method() != none;
    });
  };
  if (launch()) return;

  // An input that is not finite, or nearly so, is too rare to keep a second copy for.
  keep = false;
  panels = prepare(Form::Kind::panels, make_panels);
  std::tie(c.packed, c.method) = std::pair(panels.const_data_ptr(), direct);
  launch();
}

}  // namespace intel_ext::ops
