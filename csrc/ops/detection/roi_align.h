// intel_ext::roi_align and its gradient.
#pragma once

#include "ops/calls.h"
#include "shared/boxes.h"

namespace intel_ext::ops {

inline constexpr const char* kRoiAlign = "intel_ext::roi_align";

// Each takes checked arguments with elements. `rois` are [box, 5], and `bins` are down and across.
at::Tensor roi_align_cpu(const at::Tensor& input, const at::Tensor& rois, at::IntArrayRef bins,
                         const boxes::Sampling& sampling);
at::Tensor roi_align_backward_cpu(const at::Tensor& gradient, const at::Tensor& rois,
                                  at::IntArrayRef input_sizes, bool channels_last,
                                  const boxes::Sampling& sampling);

at::Tensor roi_align_twin(const at::Tensor& input, const at::Tensor& rois, at::IntArrayRef bins,
                          const boxes::Sampling& sampling);
at::Tensor roi_align_backward_twin(const at::Tensor& gradient, const at::Tensor& rois,
                                   at::IntArrayRef input_sizes, const boxes::Sampling& sampling);

}  // namespace intel_ext::ops
