#include "ops/host.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include <c10/core/GradMode.h>
#include <sys/sysinfo.h>

namespace intel_ext::ops {

bool is_within_storage(const at::Tensor& t) {
  return t.numel() == 0 ||
         at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.element_size(),
                                          t.storage_offset()) <= t.storage().nbytes();
}

static bool is_ordinary_in_any_dtype(const at::Tensor& t) {
  return t.defined() && !at::isTensorSubclassLike(t) && t.layout() == at::kStrided &&
         !t.is_nested() && !t.is_neg() && !t._is_zerotensor() && t.numel() > 0 &&
         is_within_storage(t) && !t._fw_grad(0).defined() &&
         !c10::impl::tls_is_dispatch_key_included(
             c10::DispatchKey::FuncTorchDynamicLayerFrontMode) &&
         !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode);
}

bool is_ordinary(const at::Tensor& t) {
  return is_ordinary_in_any_dtype(t) && has_kernels(t.scalar_type());
}

bool is_plain_index(const at::Tensor& t) {
  return is_ordinary_in_any_dtype(t) && t.is_cpu() && t.scalar_type() == at::kLong &&
         t.is_contiguous();
}

bool is_plain_mask(const at::Tensor& t) {
  return is_ordinary_in_any_dtype(t) && t.is_cpu() &&
         (t.scalar_type() == at::kBool || has_kernels(t.scalar_type()));
}

bool needs_gradient(at::TensorList tensors) {
  return c10::GradMode::is_enabled() && std::ranges::any_of(tensors, [](const at::Tensor& t) {
           return t.defined() && t.requires_grad();
         });
}

void check_size(const char* op, at::IntArrayRef sizes, at::ScalarType dtype) {
  static const double memory = [] {
    struct sysinfo facts = {};
    sysinfo(&facts);
    return (double(facts.totalram) + facts.totalswap) * facts.mem_unit;
  }();
  double bytes = c10::elementSize(dtype);
  for (const int64_t size : sizes) bytes *= size;
  TORCH_CHECK_WITH(OutOfMemoryError, bytes <= memory, op, ": a result of shape ", sizes,
                   " would take ", bytes / 1e9, " GB, which is more memory than this machine has");
}

bool has_kernels(const char* op, const Layer& layer) {
  bool covered = has_kernels(layer.compute_dtype()) && has_kernels(layer.result_dtype());
  layer.for_each_tensor([&](const char* name, const at::Tensor& t) {
    covered = covered && has_kernels(t.scalar_type()) && t.numel() > 0;
    TORCH_CHECK(is_within_storage(t), op, ": '", name, "' needs more bytes than its storage has");
  });
  return covered;
}

}  // namespace intel_ext::ops
