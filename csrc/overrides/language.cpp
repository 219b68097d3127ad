#include "overrides/language.h"

#include <ATen/ExpandUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <cstring>

#include "cpu/language.h"
#include "cpu/table.h"
#include "overrides/kernels.h"
#include "overrides/overrides.h"

namespace intel_ext::overrides {
namespace {

bool may_skip_stock(std::initializer_list<const at::Tensor*> tensors) {
  const at::ScalarType dtype = (*tensors.begin())->scalar_type();
  return !at::autocast::is_autocast_enabled(at::kCPU) &&
         !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer) &&
         std::ranges::all_of(tensors, [&](const at::Tensor* t) {
           return ops::is_plain(*t) && t->scalar_type() == dtype && t->dim() > 0 &&
                  t->stride(-1) == 1 && !(t->requires_grad() && at::GradMode::is_enabled());
         });
}

}  // namespace

OptionalTensor rms_norm(const at::Tensor& input, const at::Tensor& weight, double epsilon) {
  if (!may_skip_stock({&input, &weight}) || !input.is_contiguous() ||
      weight.sizes() != at::IntArrayRef{input.size(-1)}) {
    return {};
  }
  INTEL_EXT_RECORD("rms_norm");
  at::Tensor out = empty_result(input.sizes(), input.scalar_type());
  ops::unrecorded_kernels().rms_norm(
      {input.const_data_ptr(), weight.const_data_ptr(), out.mutable_data_ptr(),
       ops::dtype_of(input), input.numel() / weight.numel(), weight.numel(),
       static_cast<float>(epsilon)},
      threads());
  return out;
}

OptionalTensor rotary(const at::Tensor& input, const at::Tensor& cosines, const at::Tensor& sines) {
  if (!may_skip_stock({&input, &cosines, &sines}) || input.dim() != 4 || input.size(3) % 2 ||
      !input.is_non_overlapping_and_dense()) {
    return {};
  }
  for (const at::Tensor* t : {&cosines, &sines}) {
    if (t->dim() != 4 || t->size(3) != input.size(3) ||
        !at::is_expandable_to(t->sizes(), input.sizes()))
      return {};
  }
  INTEL_EXT_RECORD("rotary");
  const auto broadcast = [](const at::Tensor& t) {
    const auto stride = [&](int axis) { return t.size(axis) == 1 ? 0 : t.stride(axis); };
    return cpu::Heads{t.const_data_ptr(), ops::dtype_of(t), stride(0), stride(1), stride(2)};
  };
  at::Tensor out = empty_result(input.sizes(), input.strides(), input.scalar_type());
  ops::unrecorded_kernels().rotary(
      {broadcast(input), broadcast(cosines), broadcast(sines), broadcast(out), input.size(0),
       input.size(1), input.size(2), input.size(3)},
      threads());
  return out;
}

OptionalTensor attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                      bool causal, double scale) {
  if (!is_live(kStockOps) || !may_skip_stock({&query, &key, &value}) || query.dim() != 4) return {};
  const auto results = attention(query, key, value, 0, causal && query.size(2) > 1, {}, scale);
  if (!results) return {};
  const at::AutoDispatchBelowADInplaceOrView not_a_view;
  return std::get<0>(*results).transpose(1, 2).contiguous();
}

bool copy_tokens(const at::Tensor& room, int64_t first, const at::Tensor& tokens) {
  if (!may_skip_stock({&room, &tokens}) || !room.is_contiguous()) return false;
  const int64_t size = room.element_size(), bytes = room.size(3) * size;
  char* to = static_cast<char*>(room.mutable_data_ptr());
  const char* from = static_cast<const char*>(tokens.const_data_ptr());
  const auto sizes = tokens.sizes(), strides = tokens.strides();
  for (int64_t head = 0; head < sizes[0] * sizes[1]; ++head) {
    const int64_t start = head / sizes[1] * strides[0] + head % sizes[1] * strides[1];
    for (int64_t i = 0; i < sizes[2]; ++i)
      std::memcpy(to + (head * room.size(2) + first + i) * bytes,
                  from + (start + i * strides[2]) * size, bytes);
  }
  return true;
}

}  // namespace intel_ext::overrides
