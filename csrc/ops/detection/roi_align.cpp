// The schemas of ROIAlign, its checks, and its kernel for each dispatch key.

#include "ops/detection/roi_align.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "ops/autograd/node.h"
#include "ops/checks.h"
#include "ops/device/detection.h"

namespace intel_ext::ops {
namespace {

using c10::SymInt;

void check(const at::Tensor& values, const at::Tensor& rois, int64_t ratio) {
  TORCH_CHECK(
      values.dim() == 4 && values.layout() == at::kStrided && values.is_floating_point(), kRoiAlign,
      ": expected a dense floating-point input of shape [batch, channels, height, width], but got ",
      values.scalar_type(), " of shape ", values.sym_sizes());
  TORCH_CHECK(rois.dim() == 2 && rois.sym_size(1) == 5 && rois.layout() == at::kStrided, kRoiAlign,
              ": expected boxes of shape [count, 5], but got ", rois.sym_sizes());
  TORCH_CHECK(rois.device() == values.device(), kRoiAlign,
              ": expected the boxes on the input's device, ", values.device(), ", but got ",
              rois.device());
  TORCH_CHECK(ratio <= INT16_MAX, kRoiAlign, ": expected a sampling ratio of at most ", INT16_MAX,
              ", but got ", ratio);
}

at::Tensor forward(const at::Tensor& input, const at::Tensor& rois, double scale, SymInt height,
                   SymInt width, int64_t ratio, bool aligned) {
  check(input, rois, ratio);
  TORCH_CHECK(height > 0 && width > 0, kRoiAlign, ": expected an output size above 0, but got ",
              height, " by ", width);
  const at::SymDimVector shape = {rois.sym_size(0), input.sym_size(1), height, width};
  if (input.is_meta()) return input.new_empty_symint(shape);
  const at::IntArrayRef sizes = C10_AS_INTARRAYREF_SLOW(shape);
  if (input.is_cpu()) check_size(kRoiAlign, sizes, input.scalar_type());
  if (sizes[0] == 0 || sizes[1] == 0) return input.new_empty(sizes);
  TORCH_CHECK(input.numel() > 0, kRoiAlign, ": there are boxes, but the input of shape ",
              input.sizes(), " has no pixels");
  const auto route = has_device_kernels(input) ? roi_align_device
                     : is_plain(input)         ? roi_align_cpu
                                               : roi_align_twin;
  return route(input, rois, sizes.slice(2), {scale, ratio, aligned});
}

at::Tensor backward(const at::Tensor& gradient, const at::Tensor& rois, double scale,
                    c10::SymIntArrayRef shape, int64_t ratio, bool aligned, bool channels_last) {
  check(gradient, rois, ratio);
  TORCH_CHECK(shape.size() == 4 && gradient.sym_size(0) == rois.sym_size(0) &&
                  gradient.sym_size(1) == shape[1],
              kRoiAlign, ": a gradient of shape ", gradient.sym_sizes(), " does not fit ",
              rois.sym_size(0), " boxes and an input of shape ", shape);
  const auto layout = channels_last ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
  if (gradient.is_meta()) return at::empty_symint(shape, gradient.options(), layout);
  const at::IntArrayRef sizes = C10_AS_INTARRAYREF_SLOW(shape);
  if (gradient.is_cpu()) check_size(kRoiAlign, sizes, at::kFloat);
  if (gradient.numel() == 0 || c10::multiply_integers(sizes) <= 0)
    return at::empty(sizes, gradient.options(), layout).zero_();
  const boxes::Sampling sampling = {scale, ratio, aligned};
  if (has_device_kernels(gradient))
    return roi_align_backward_device(gradient, rois, sizes, sampling).contiguous(layout);
  if (is_plain(gradient))
    return roi_align_backward_cpu(gradient, rois, sizes, channels_last, sampling);
  return roi_align_backward_twin(gradient, rois, sizes, sampling).contiguous(layout);
}

template <class Function>
c10::TypedOperatorHandle<Function> op_named(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Function>();
}

struct RoiCall {
  boxes::Sampling sampling;
  at::SymDimVector input_sizes, pooled_sizes;
  bool channels_last;
  bool is_backward;
};

struct RoiState : NodeState {
  RoiCall call;
};

at::Tensor dispatch(const at::Tensor& values, const at::Tensor& rois, const RoiCall& s,
                    bool backwards) {
  static const auto pool = op_named<decltype(forward)>(kRoiAlign);
  static const auto spread = op_named<decltype(backward)>("intel_ext::_roi_align_backward");
  const auto [scale, ratio, aligned] = s.sampling;
  if (backwards)
    return spread.call(values, rois, scale, s.input_sizes, ratio, aligned, s.channels_last);
  return pool.call(values, rois, scale, s.pooled_sizes[0], s.pooled_sizes[1], ratio, aligned);
}

}  // namespace

// For both ops, since each is linear and the other's gradient.
struct RoiAlign : torch::autograd::Function<RoiAlign> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& values,
                            const at::Tensor& rois, const RoiCall* state) {
    keep_gradients_undefined(context);
    NodeState::make<RoiState>(context, {}).call = *state;
    context->save_for_backward({rois});
    const at::AutoDispatchBelowADInplaceOrView below;
    return dispatch(values, rois, *state, state->is_backward);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    if (!gradients[0].defined()) return variable_list(3);
    const NodeScope scope;
    const RoiCall& s = NodeState::of<RoiState>(context).call;
    return {dispatch(gradients[0], context->get_saved_variables()[0], s, !s.is_backward), {}, {}};
  }
};

namespace {

at::Tensor with_gradient(const at::Tensor& values, const at::Tensor& rois, const RoiCall& state) {
  if (values.requires_grad() || values._fw_grad(0).defined())
    return RoiAlign::apply(values, rois.detach(), &state);
  const at::AutoDispatchBelowADInplaceOrView below;
  return dispatch(values, rois, state, state.is_backward);
}

at::Tensor forward_autograd(const at::Tensor& input, const at::Tensor& rois, double scale,
                            SymInt height, SymInt width, int64_t ratio, bool aligned) {
  const at::SymDimVector sizes(input.sym_sizes());
  return with_gradient(
      input, rois,
      {{scale, ratio, aligned}, sizes, {height, width}, looks_channels_last(input), false});
}

at::Tensor backward_autograd(const at::Tensor& gradient, const at::Tensor& rois, double scale,
                             c10::SymIntArrayRef shape, int64_t ratio, bool aligned,
                             bool channels_last) {
  check(gradient, rois, ratio);
  const at::SymDimVector bins(gradient.sym_sizes().slice(2));
  return with_gradient(
      gradient, rois,
      {{scale, ratio, aligned}, at::SymDimVector(shape), bins, channels_last, true});
}

}  // namespace

// Autocast has nothing to do: as in torchvision, sums are fp32 and the result has the input's
// dtype.
TORCH_LIBRARY_FRAGMENT(intel_ext, m) {
  using c10::DispatchKey;
  m.def(
      "roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, "
      "SymInt pooled_width, int sampling_ratio=-1, bool aligned=False) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  m.def(
      "_roi_align_backward(Tensor gradient, Tensor rois, float spatial_scale, SymInt[] input_size, "
      "int sampling_ratio, bool aligned, bool channels_last) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  for (const auto key : {DispatchKey::CompositeExplicitAutograd, DispatchKey::Meta}) {
    m.impl("roi_align", torch::dispatch(key, TORCH_FN(forward)));
    m.impl("_roi_align_backward", torch::dispatch(key, TORCH_FN(backward)));
  }
  m.impl("roi_align", torch::dispatch(DispatchKey::Autograd, TORCH_FN(forward_autograd)));
  m.impl("_roi_align_backward",
         torch::dispatch(DispatchKey::Autograd, TORCH_FN(backward_autograd)));
}

}  // namespace intel_ext::ops
