// Pooling and gating. The kernels are channels-last.

#include <ATen/native/Pool.h>

#include "cpu/table.h"
#include "ops/checks.h"
#include "ops/layout.h"
#include "overrides/kernels.h"

namespace intel_ext::overrides {
namespace {

using ops::has_channels_last_strides;

bool is_channels_last_image(const at::Tensor& t) {
  return is_readable(t, t.scalar_type()) && has_channels_last_strides(t);
}

// As they pass between static int8 layers.
bool is_image_of_bytes(const at::Tensor& t) {
  return t.defined() && t.is_cpu() && t.layout() == at::kStrided && !t.is_nested() &&
         t.scalar_type() == at::kByte && t.numel() > 0 && ops::is_within_storage(t) &&
         has_channels_last_strides(t);
}

using Kernel = decltype(&cpu::Kernels::max_pool);

// `settings` lacks what the tensors tell.
void pool(Emitter& emit, Kernel kernel, const at::Tensor& input, const at::Tensor& out,
          cpu::Pooling settings) {
  settings.input = input.const_data_ptr();
  settings.out = out.mutable_data_ptr();
  settings.dtype = ops::dtype_of(input);
  settings.batch = input.size(0);
  settings.channels = input.size(1);
  settings.height.input = input.size(2);
  settings.width.input = input.size(3);
  emit.launch([kernel, settings] { (ops::kernels().*kernel)(settings, threads()); });
}

OptionalTensor over_images(Emitter& emit, const at::Tensor& input, at::OptionalIntArrayRef axes,
                           bool keep_axes, int64_t divisor) {
  if (!axes || axes->size() != 2 || !is_channels_last_image(input)) return {};
  const auto has = [&](int64_t axis) {
    return std::ranges::count(*axes, axis) + std::ranges::count(*axes, axis - 4) == 1;
  };
  if (!has(2) || !has(3)) return {};

  INTEL_EXT_RECORD("pool");
  const at::DimVector sizes = {input.size(0), input.size(1), 1, 1};
  at::Tensor out =
      emit.result(at::IntArrayRef(sizes).slice(0, keep_axes ? 4 : 2), input.scalar_type());
  cpu::Pooling settings = {};
  settings.divisor = divisor;
  pool(emit, &cpu::Kernels::mean_pool, input, out, settings);
  return out;
}

// For each axis, with the last one last. Nothing if stock would refuse them.
std::optional<std::array<cpu::Axis, 3>> windows_of(const at::Tensor& input, at::IntArrayRef sizes,
                                                   at::IntArrayRef stride, at::IntArrayRef padding,
                                                   at::IntArrayRef dilation, bool ceil_mode) {
  const size_t axes = input.dim() - 2;
  if (stride.empty()) stride = sizes;
  for (const at::IntArrayRef values : {sizes, stride, padding, dilation}) {
    if ((values.size() != 1 && values.size() != axes) || std::ranges::max(values) > INT16_MAX)
      return {};
  }
  std::array<cpu::Axis, 3> windows;
  for (size_t i = 0; i < axes; ++i) {
    const auto get = [&](at::IntArrayRef values) { return values[i % values.size()]; };
    cpu::Axis& a = windows[3 - axes + i] = {
        input.size(2 + i), 0, get(sizes), get(stride), get(padding), get(dilation)};
    if (std::min({a.kernel, a.stride, a.dilation}) < 1 || a.padding < 0 || a.padding > a.kernel / 2)
      return {};
    a.output = at::native::pooling_output_shape(a.input, a.kernel, a.padding, a.stride, a.dilation,
                                                ceil_mode);
    if (a.output < 1) return {};
  }
  return windows;
}

OptionalTensor over_windows(Emitter& emit, Kernel kernel, const at::Tensor& input,
                            at::IntArrayRef sizes, at::IntArrayRef stride, at::IntArrayRef padding,
                            at::IntArrayRef dilation, bool ceil_mode, cpu::Pooling settings) {
  // Stock's channels-first kernels use no vectors, and take longer than changing the layout twice.
  const bool channels_first = is_readable(input, input.scalar_type()) && input.dim() == 4 &&
                              input.size(1) >= 8 && input.is_contiguous() &&
                              !ops::looks_channels_last(input);
  if (!channels_first && !is_channels_last_image(input) && kernel != &cpu::Kernels::max_pool_bytes)
    return {};
  const auto windows = windows_of(input, sizes, stride, padding, dilation, ceil_mode);
  const auto has_gaps = [](const cpu::Axis& a) { return a.kernel < a.stride; };
  if (!windows || (channels_first && std::ranges::any_of(*windows, has_gaps))) return {};
  settings.height = (*windows)[1];
  settings.width = (*windows)[2];

  INTEL_EXT_RECORD("pool");
  at::Tensor out = ops::empty_channels_last(
      {input.size(0), input.size(1), settings.height.output, settings.width.output},
      input.scalar_type(), emit);
  pool(emit, kernel, ops::to_channels_last(input, emit), out, settings);
  return channels_first ? ops::to_channels_first(out, emit) : out;
}

// To one pixel, for which stock takes the mean and gives it the strides of channels-last.
OptionalTensor adaptive_avg_pool2d(Emitter& emit, const at::Tensor& input, at::IntArrayRef sizes) {
  if (sizes != at::IntArrayRef{1, 1}) return {};
  const OptionalTensor out = over_images(emit, input, at::IntArrayRef{2, 3}, true, 0);
  if (!out) return {};
  const int64_t channels = input.size(1);
  return out->as_strided(out->sizes(), {channels, 1, channels, channels});
}

// Over each image of the volumes, and then along their depth.
OptionalTensor max_pool3d(Emitter& emit, const at::Tensor& input, at::IntArrayRef sizes,
                          at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                          bool ceil_mode) {
  if (!is_readable(input, input.scalar_type()) || input.dim() != 5 || input.is_contiguous() ||
      !ops::is_dense_channels_last(input) || !ops::looks_channels_last(input))
    return {};
  const auto windows = windows_of(input, sizes, stride, padding, dilation, ceil_mode);
  if (!windows) return {};
  INTEL_EXT_RECORD("pool");
  const auto& [depth, height, width] = *windows;
  const int64_t batch = input.size(0), channels = input.size(1),
                pixels = height.output * width.output;
  const at::Tensor images =
      emit.result({batch, depth.input, pixels, channels}, input.scalar_type());
  at::Tensor out = ops::empty_channels_last(
      {batch, channels, depth.output, height.output, width.output}, input.scalar_type(), emit);
  const cpu::Dtype dtype = ops::dtype_of(input);
  emit.launch([first = cpu::Pooling{input.const_data_ptr(), images.mutable_data_ptr(), dtype,
                                    batch * depth.input, channels, height, width},
               second = cpu::Pooling{images.const_data_ptr(),
                                     out.mutable_data_ptr(),
                                     dtype,
                                     batch,
                                     pixels * channels,
                                     depth,
                                     {}}] {
    for (const cpu::Pooling* pass : {&first, &second}) ops::kernels().max_pool(*pass, threads());
  });
  return out;
}

}  // namespace

OptionalTensor mean(Emitter& emit, const at::Tensor& input, at::OptionalIntArrayRef axes,
                    bool keep_axes, std::optional<at::ScalarType> dtype) {
  return dtype ? std::nullopt : over_images(emit, input, axes, keep_axes, 0);
}

OptionalTensor sum(Emitter& emit, const at::Tensor& input, at::OptionalIntArrayRef axes,
                   bool keep_axes, std::optional<at::ScalarType> dtype) {
  return dtype ? std::nullopt : over_images(emit, input, axes, keep_axes, 1);
}

OptionalTensor max_pool2d(Emitter& emit, const at::Tensor& input, at::IntArrayRef kernel,
                          at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                          bool ceil_mode) {
  return over_windows(
      emit, is_image_of_bytes(input) ? &cpu::Kernels::max_pool_bytes : &cpu::Kernels::max_pool,
      input, kernel, stride, padding, dilation, ceil_mode, {});
}

OptionalTensor avg_pool2d(Emitter& emit, const at::Tensor& input, at::IntArrayRef kernel,
                          at::IntArrayRef stride, at::IntArrayRef padding, bool ceil_mode,
                          bool padding_counts, std::optional<int64_t> divisor) {
  if (divisor == 0) return {};
  cpu::Pooling settings = {};
  settings.divisor = divisor.value_or(0);
  settings.padding_counts = padding_counts;
  return over_windows(emit, &cpu::Kernels::average_pool, input, kernel, stride, padding, 1,
                      ceil_mode, settings);
}

OptionalTensor mul(Emitter& emit, const at::Tensor& first, const at::Tensor& second) {
  if (first.dim() != 4 || second.dim() != 4) return {};
  const bool gate_first = first.numel() < second.numel();
  const at::Tensor &input = gate_first ? second : first, &gate = gate_first ? first : second;
  if (gate.sizes() != at::IntArrayRef{input.size(0), input.size(1), 1, 1} ||
      !is_channels_last_image(input) || !is_readable(gate, input.scalar_type()) ||
      !gate.is_contiguous()) {
    return {};
  }
  INTEL_EXT_RECORD("gate");
  at::Tensor out = ops::empty_channels_last(input.sizes(), input.scalar_type(), emit);
  cpu::Pooling settings = {};
  settings.factors = gate.const_data_ptr();
  pool(emit, &cpu::Kernels::gate, input, out, settings);
  return out;
}

const ops::Row kPoolingRows[] = {{"aten::adaptive_avg_pool2d", adaptive_avg_pool2d},
                                 {"aten::avg_pool2d", avg_pool2d},
                                 {"aten::max_pool2d", max_pool2d},
                                 {"aten::max_pool3d", max_pool3d},
                                 {"aten::mean.dim", mean},
                                 {"aten::mul.Tensor", mul}};

}  // namespace intel_ext::overrides
