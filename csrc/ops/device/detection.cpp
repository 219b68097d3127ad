#include "ops/device/detection.h"

#include <ATen/Context.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/arange.h>

namespace intel_ext::ops {
namespace {

void align(bool backward, const at::Tensor& image, const at::Tensor& rois, const at::Tensor& pooled,
           const boxes::Sampling& sampling) {
  const at::Tensor boxes = rois.to(at::kFloat).contiguous(), images = boxes.select(1, 0);
  // On the device, so that the host need not wait.
  at::_assert_async(images.gt(-1).logical_and(images.lt(image.size(0))).all(),
                    "intel_ext::roi_align: a box's batch index is out of range");
  launch_on_device(
      cuda::RoiAlign{backward,
                     values_of(image),
                     image.size(0),
                     image.size(1),
                     image.size(2),
                     image.size(3),
                     {image.stride(0), image.stride(1), image.stride(2), image.stride(3)},
                     boxes.const_data_ptr<float>(),
                     boxes.size(0),
                     values_of(pooled),
                     pooled.size(2),
                     pooled.size(3),
                     sampling},
      image);
}

}  // namespace

at::Tensor roi_align_device(const at::Tensor& input, const at::Tensor& rois, at::IntArrayRef bins,
                            const boxes::Sampling& sampling) {
  at::Tensor out = input.new_empty({rois.size(0), input.size(1), bins[0], bins[1]});
  align(false, input, rois, out, sampling);
  return out;
}

at::Tensor roi_align_backward_device(const at::Tensor& gradient, const at::Tensor& rois,
                                     at::IntArrayRef sizes, const boxes::Sampling& sampling) {
  at::globalContext().alertNotDeterministic("intel_ext::roi_align's backward pass on a GPU");
  const at::Tensor image = gradient.new_zeros(sizes, gradient.options().dtype(at::kFloat));
  align(true, image, rois, gradient.contiguous(), sampling);
  return image.to(gradient.scalar_type());
}

at::Tensor nms_device(const at::Tensor& boxes, const at::Tensor& order, float threshold) {
  const int64_t count = order.numel(), words = (count + 63) / 64;
  const at::Tensor sorted = boxes.index_select(0, order),
                   overlaps = order.new_empty({count, words}),
                   dropped = order.new_zeros({words, 1});
  const auto bits = [](const at::Tensor& t) {
    return static_cast<uint64_t*>(t.mutable_data_ptr());
  };
  launch_on_device(cuda::Overlaps{sorted.const_data_ptr<float>(), count, threshold, bits(overlaps)},
                   boxes);
  launch_on_device(cuda::Suppression{bits(overlaps), count, bits(dropped)}, boxes);
  const at::Tensor is_kept =
      dropped.bitwise_right_shift(at::arange(64, order.options())).bitwise_and(1).eq(0);
  return order.masked_select(is_kept.flatten().slice(0, 0, count));
}

}  // namespace intel_ext::ops
