// intel_ext::nms and intel_ext::batched_nms. Their fake kernels are in intel_ext/ops/detection.py.

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_unique.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <cmath>

#include "cpu/detection.h"
#include "cpu/table.h"
#include "ops/device/detection.h"
#include "ops/host.h"
#include "runtime/memory.h"

namespace intel_ext::ops {
namespace {

void check_boxes(const char* op, const at::Tensor& boxes, const at::Tensor& each,
                 const char* name) {
  TORCH_CHECK(boxes.dim() == 2 && boxes.size(1) == 4 && boxes.is_floating_point(), op,
              ": expected floating-point boxes of shape [count, 4], but got ", boxes.scalar_type(),
              " of shape ", boxes.sizes());
  TORCH_CHECK(each.sizes() == boxes.sizes().slice(0, 1), op, ": expected ", name, " of shape [",
              boxes.size(0), "], but got ", each.sizes());
  TORCH_CHECK(each.device() == boxes.device(), op, ": expected ", name, " on the boxes' device, ",
              boxes.device(), ", but got ", each.device());
}

at::Tensor best_first(const at::Tensor& scores) {
  return std::get<1>(scores.sort(/*stable=*/true, /*dim=*/0, /*descending=*/true));
}

at::Tensor nms_twin(const at::Tensor& boxes, at::Tensor order, double threshold) {
  const at::Tensor low = boxes.slice(1, 0, 2), high = boxes.slice(1, 2, 4);
  const at::Tensor areas = high.sub(low).prod(1);
  at::Tensor kept = order.new_empty(order.sizes());
  int64_t count = 0;
  while (order.numel() > 0) {
    const at::Tensor best = order.slice(0, 0, 1), rest = order.slice(0, 1);
    kept.narrow(0, count++, 1).copy_(best);
    const auto of = [](const at::Tensor& values, const at::Tensor& which) {
      return values.index_select(0, which);
    };
    const at::Tensor shared = of(high, best)
                                  .minimum(of(high, rest))
                                  .sub(of(low, best).maximum(of(low, rest)))
                                  .clamp_min(0)
                                  .prod(1);
    const at::Tensor overlap = shared.div(of(areas, best).add(of(areas, rest)).sub(shared));
    order = rest.masked_select(overlap.gt(threshold).logical_not());
  }
  return kept.slice(0, 0, count).clone();
}

at::Tensor nms(const at::Tensor& given_boxes, const at::Tensor& scores, double threshold) {
  check_boxes("intel_ext::nms", given_boxes, scores, "scores");
  const at::AutoDispatchBelowADInplaceOrView no_gradient;
  const at::Tensor order = best_first(scores).contiguous();
  if (order.numel() == 0) return order;
  const at::Tensor boxes =
      given_boxes.to(c10::promoteTypes(given_boxes.scalar_type(), at::kFloat)).contiguous();
  if (boxes.scalar_type() == at::kDouble) return nms_twin(boxes, order, threshold);
  // An overlap, which is a float, is above the threshold just if it is above this.
  float bound = threshold;
  if (bound > threshold) bound = std::nextafter(bound, -INFINITY);
  if (has_device_kernels(boxes)) return nms_device(boxes, order, bound);
  if (!is_plain(boxes)) return nms_twin(boxes, order, bound);

  const int64_t count = order.numel();
  const at::Tensor workspace = at::zeros({5, count + cpu::kChannelPadding}, at::kFloat);
  const at::Tensor kept = empty_result({count}, at::kLong);
  const int64_t found =
      kernels().nms({boxes.const_data_ptr<float>(), order.const_data_ptr<int64_t>(), count, bound,
                     workspace.mutable_data_ptr<float>(), kept.mutable_data_ptr<int64_t>()},
                    threads());
  return kept.slice(0, 0, found).clone();
}

// Moving each class's boxes apart rounds them, and so decides some ties. To give torchvision's very
// indices, that is done for as many boxes as torchvision does it for.
at::Tensor batched_nms(const at::Tensor& boxes, const at::Tensor& scores, const at::Tensor& classes,
                       double threshold) {
  check_boxes("intel_ext::batched_nms", boxes, scores, "scores");
  check_boxes("intel_ext::batched_nms", boxes, classes, "idxs");
  const at::AutoDispatchBelowADInplaceOrView no_gradient;
  if (boxes.numel() == 0) return nms(boxes, scores, threshold);
  if (boxes.numel() <= (boxes.is_cpu() ? 4'000 : 100'000)) {
    const at::Tensor wide = boxes.to(c10::promoteTypes(boxes.scalar_type(), at::kFloat));
    return nms(wide.add(classes.to(wide.scalar_type()).mul(wide.max().add(1)).unsqueeze(1)), scores,
               threshold);
  }
  at::Tensor is_kept = at::zeros(scores.sizes(), scores.options().dtype(at::kBool));
  for (const at::Tensor& name : std::get<0>(at::_unique(classes)).unbind()) {
    const at::Tensor members = classes.eq(name).nonzero().squeeze(1);
    const at::Tensor kept =
        nms(boxes.index_select(0, members), scores.index_select(0, members), threshold);
    is_kept.index_fill_(0, members.index_select(0, kept), true);
  }
  const at::Tensor kept = is_kept.nonzero().squeeze(1);
  // This sort is not stable in torchvision either.
  return kept.index_select(0,
                           std::get<1>(scores.index_select(0, kept).sort(0, /*descending=*/true)));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(intel_ext, m) {
  m.set_python_module("intel_ext.ops.detection");
  m.def("nms(Tensor boxes, Tensor scores, float iou_threshold) -> Tensor",
        {at::Tag::pt2_compliant_tag});
  m.def("batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold) -> Tensor",
        {at::Tag::pt2_compliant_tag});
  m.impl("nms", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(nms)));
  m.impl("batched_nms",
         torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(batched_nms)));
  for (const char* name : {"nms", "batched_nms"}) {
    m.impl(name,
           torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
  }
}

}  // namespace intel_ext::ops
