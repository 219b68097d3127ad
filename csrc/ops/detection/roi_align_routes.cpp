// ROIAlign on the CPU's kernels, and in stock ops.

#include <ATen/ops/zeros.h>

#include "cpu/detection.h"
#include "cpu/table.h"
#include "ops/detection/roi_align.h"
#include "ops/host.h"
#include "ops/layout.h"
#include "runtime/memory.h"

namespace intel_ext::ops {
namespace {

// The boxes as dense rows of `dtype` on the CPU.
at::Tensor checked_boxes(const at::Tensor& rois, int64_t batch, at::ScalarType dtype) {
  const at::Tensor boxes = rois.to(at::kCPU, dtype).contiguous();
  const at::Tensor images = boxes.select(1, 0).to(at::kDouble);
  const auto image = images.accessor<const double, 1>();
  for (int64_t i = 0; i < image.size(0); ++i) {
    TORCH_CHECK_INDEX(image[i] > -1 && image[i] < batch, kRoiAlign, ": box ", i,
                      " has batch index ", image[i], ", but the input has ", batch, " images");
  }
  return boxes;
}

cpu::Regions regions_of(const at::Tensor& image, const at::Tensor& boxes, const at::Tensor& pooled,
                        const boxes::Sampling& sampling) {
  return {const_cast<void*>(image.const_data_ptr()),
          dtype_of(image),
          !image.is_contiguous(),
          image.size(0),
          image.size(1),
          image.size(2),
          image.size(3),
          boxes.const_data_ptr<float>(),
          boxes.size(0),
          const_cast<void*>(pooled.const_data_ptr()),
          dtype_of(pooled),
          pooled.size(2),
          pooled.size(3),
          sampling};
}

// Whether changing the images' layout costs less than reading them an element at a time. A bin
// then takes about as long as turning 30 pixels does.
bool is_worth_turning(at::IntArrayRef image, at::IntArrayRef pooled) {
  return 30.0 * pooled[0] * pooled[2] * pooled[3] > double(image[0]) * image[2] * image[3];
}

// [bin, pixel]: each pixel's weight in each bin along one side of a box.
template <class Real>
at::Tensor side_weights(const boxes::Side<Real>& side, int64_t bins) {
  at::Tensor weights = at::zeros({bins, side.size}, c10::CppTypeToScalarType<Real>::value);
  for (int64_t bin = 0; bin < bins; ++bin) {
    Real* row = weights.mutable_data_ptr<Real>() + bin * side.size;
    int64_t first, end;
    side.near_image(bin, first, end);
    for (int64_t i = first; i < end; ++i) {
      const auto sample = side.sample(bin, i);
      if (!sample.is_inside) continue;
      row[sample.low] += (1 - sample.weight) / side.samples;
      row[sample.high] += sample.weight / side.samples;
    }
  }
  return weights;
}

// Calls `visit(box, image, weights down, weights across)`, in the dtype and on the device of
// `like`.
template <class Visit>
void for_each_box(const at::Tensor& rois, at::IntArrayRef image, at::IntArrayRef bins,
                  const boxes::Sampling& sampling, const at::Tensor& like, const Visit& visit) {
  const at::Tensor boxes = checked_boxes(rois, image[0], like.scalar_type());
  const auto walk = [&]<class Real>(const Real* b) {
    for (int64_t i = 0; i < boxes.size(0); ++i, b += 5) {
      visit(
          i, int64_t(b[0]),
          side_weights<Real>({b[2], b[4], bins[0], image[2], sampling}, bins[0]).to(like.device()),
          side_weights<Real>({b[1], b[3], bins[1], image[3], sampling}, bins[1]).to(like.device()));
    }
  };
  like.scalar_type() == at::kDouble ? walk(boxes.const_data_ptr<double>())
                                    : walk(boxes.const_data_ptr<float>());
}

at::Tensor widened(const at::Tensor& t) {
  return t.to(c10::promoteTypes(t.scalar_type(), at::kFloat));
}

}  // namespace

at::Tensor roi_align_cpu(const at::Tensor& input, const at::Tensor& rois, at::IntArrayRef bins,
                         const boxes::Sampling& sampling) {
  const at::Tensor boxes = checked_boxes(rois, input.size(0), at::kFloat);
  at::Tensor out =
      empty_result({boxes.size(0), input.size(1), bins[0], bins[1]}, input.scalar_type());
  const bool stays = input.is_contiguous() && !is_worth_turning(input.sizes(), out.sizes());
  const at::Tensor image = stays ? input : to_channels_last(input);
  kernels().roi_align(regions_of(image, boxes, out, sampling), threads());
  return out;
}

at::Tensor roi_align_backward_cpu(const at::Tensor& gradient, const at::Tensor& rois,
                                  at::IntArrayRef sizes, bool channels_last,
                                  const boxes::Sampling& sampling) {
  const at::Tensor boxes = checked_boxes(rois, sizes[0], at::kFloat);
  const at::Tensor pooled = to_channels_first(gradient);
  const at::Tensor image = channels_last || is_worth_turning(sizes, pooled.sizes())
                               ? empty_channels_last(sizes, at::kFloat)
                               : empty_result(sizes, at::kFloat);
  kernels().roi_align_backward(regions_of(image, boxes, pooled, sampling), threads());
  const at::Tensor rounded = image.to(gradient.scalar_type());
  return channels_last ? rounded : to_channels_first(rounded);
}

at::Tensor roi_align_twin(const at::Tensor& input, const at::Tensor& rois, at::IntArrayRef bins,
                          const boxes::Sampling& sampling) {
  const at::Tensor images = widened(input);
  at::Tensor out = images.new_empty({rois.size(0), input.size(1), bins[0], bins[1]});
  for_each_box(rois, input.sizes(), bins, sampling, images,
               [&](int64_t box, int64_t image, const at::Tensor& down, const at::Tensor& across) {
                 out[box].copy_(down.matmul(images[image].matmul(across.t())));
               });
  return out.to(input.scalar_type());
}

at::Tensor roi_align_backward_twin(const at::Tensor& gradient, const at::Tensor& rois,
                                   at::IntArrayRef sizes, const boxes::Sampling& sampling) {
  const at::Tensor pooled = widened(gradient);
  at::Tensor images = pooled.new_zeros(sizes);
  for_each_box(rois, sizes, pooled.sizes().slice(2), sampling, pooled,
               [&](int64_t box, int64_t image, const at::Tensor& down, const at::Tensor& across) {
                 images[image].add_(down.t().matmul(pooled[box]).matmul(across));
               });
  return images.to(gradient.scalar_type());
}

}  // namespace intel_ext::ops
