// The public functions, over the private ones.

#include "intel_ext/api.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/calls.h"

namespace intel_ext {
namespace {

ops::Layer layer_of(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                    const Epilogue& e, std::optional<at::ScalarType> dtype) {
  const auto optional = [](const at::Tensor& t) {
    return t.defined() ? ops::OptionalTensor(t) : std::nullopt;
  };
  return {{input, weight, optional(bias)},
          {optional(e.norm_mean), optional(e.norm_var), optional(e.norm_weight),
           optional(e.norm_bias), e.norm_eps, optional(e.before), e.activation, e.activation_args,
           optional(e.slope), optional(e.after), e.after_op},
          {dtype, {}}};
}

at::Tensor call(const char* name, torch::jit::Stack arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(arguments);
  return arguments.back().toTensor();
}

}  // namespace

at::Tensor roi_align(const at::Tensor& input, const at::Tensor& rois, double scale, int64_t height,
                     int64_t width, int64_t ratio, bool aligned) {
  return call("intel_ext::roi_align", {input, rois, scale, height, width, ratio, aligned});
}

at::Tensor nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold) {
  return call("intel_ext::nms", {boxes, scores, iou_threshold});
}

at::Tensor batched_nms(const at::Tensor& boxes, const at::Tensor& scores, const at::Tensor& classes,
                       double iou_threshold) {
  return call("intel_ext::batched_nms", {boxes, scores, classes, iou_threshold});
}

at::Tensor linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                  const Epilogue& epilogue, std::optional<at::ScalarType> dtype) {
  return ops::linear(layer_of(input, weight, bias, epilogue, dtype));
}

at::Tensor convolution(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                       const Geometry& g, const Epilogue& epilogue,
                       std::optional<at::ScalarType> dtype) {
  return ops::convolution(
      layer_of(input, weight, bias, epilogue, dtype),
      {g.stride, g.padding, g.dilation, g.transposed, g.output_padding, g.groups, g.channels_last});
}

}  // namespace intel_ext
