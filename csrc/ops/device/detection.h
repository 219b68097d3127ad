// ROIAlign and NMS on a device's own kernels. Each takes checked arguments with elements.
#pragma once

#include "ops/device/devices.h"

namespace intel_ext::ops {

at::Tensor roi_align_device(const at::Tensor& input, const at::Tensor& rois, at::IntArrayRef bins,
                            const boxes::Sampling& sampling);
at::Tensor roi_align_backward_device(const at::Tensor& gradient, const at::Tensor& rois,
                                     at::IntArrayRef input_sizes, const boxes::Sampling& sampling);
at::Tensor nms_device(const at::Tensor& boxes, const at::Tensor& order, float threshold);

}  // namespace intel_ext::ops
