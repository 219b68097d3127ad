// Formulas that language models write out in several stock ops, each as one kernel. They decline
// under autocast, and for shapes or dtypes that would broadcast or promote.

#include "cpu/language.h"

#include <ATen/ExpandUtils.h>
#include <ATen/autocast_mode.h>

#include "cpu/table.h"
#include "ops/host.h"
#include "ops/summed_norm.h"

namespace intel_ext::ops {
namespace {

bool are_rows_of_one_dtype(std::initializer_list<const at::Tensor*> tensors) {
  const at::ScalarType dtype = (*tensors.begin())->scalar_type();
  return has_kernels(dtype) && !at::autocast::is_autocast_enabled(at::kCPU) &&
         std::ranges::all_of(tensors, [&](const at::Tensor* t) {
           return t->scalar_type() == dtype && t->numel() > 0 && t->dim() > 0 && t->stride(-1) == 1;
         });
}

// Along the last axis. `dtype` is what the normalized rows are rounded to.
OptionalTensor written_rms_norm(Emitter& emit, cpu::Addends addends, const at::Tensor& input,
                                const at::Tensor& weight, double epsilon, at::ScalarType dtype) {
  if (!are_rows_of_one_dtype({&input, &weight}) || dtype != input.scalar_type() ||
      !input.is_contiguous() || weight.sizes() != at::IntArrayRef{input.size(-1)}) {
    return {};
  }
  INTEL_EXT_RECORD("rms_norm");
  at::Tensor out = emit.result(input.sizes(), dtype);
  const cpu::RmsNorm norm = {input.const_data_ptr(),         weight.const_data_ptr(),
                             out.mutable_data_ptr(),         dtype_of(input),
                             input.numel() / weight.numel(), weight.numel(),
                             static_cast<float>(epsilon)};
  emit.launch([norm, addends] { kernels().rms_norm(norm, addends, threads()); });
  return out;
}

OptionalTensor stock_rms_norm(Emitter& emit, cpu::Addends addends, const at::Tensor& input,
                              at::IntArrayRef shape, const OptionalTensor& weight,
                              std::optional<double> epsilon) {
  if (!given(weight) || !epsilon || shape != weight->sizes()) return {};
  return written_rms_norm(emit, addends, input, *weight, *epsilon, input.scalar_type());
}

// `input` is [batch, head, token, feature], and the others broadcast to it. Its first half ends at
// `low_end`, and its second begins at `high_start`.
OptionalTensor rotary(Emitter& emit, const at::Tensor& input, const at::Tensor& cosines,
                      const at::Tensor& sines, std::optional<int64_t> low_end,
                      std::optional<int64_t> high_start) {
  if (!are_rows_of_one_dtype({&input, &cosines, &sines}) || input.dim() != 4 || input.size(3) % 2 ||
      low_end != input.size(3) / 2 || high_start != low_end ||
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
    return cpu::Heads{t.const_data_ptr(), dtype_of(t), stride(0), stride(1), stride(2)};
  };
  at::Tensor out = emit.result(input.sizes(), input.strides(), input.scalar_type());
  const cpu::Rotary turn = {broadcast(input), broadcast(cosines), broadcast(sines), broadcast(out),
                            input.size(0),    input.size(1),      input.size(2),    input.size(3)};
  emit.launch([turn] { kernels().rotary(turn, threads()); });
  return out;
}

const Row kLanguageRows[] = {{"aten::rms_norm", without_sum(stock_rms_norm)},
                             {"program::add_rms_norm.stock", with_sum(stock_rms_norm)},
                             {"program::rms_norm", without_sum(written_rms_norm)},
                             {"program::add_rms_norm", with_sum(written_rms_norm)},
                             {"program::rotary", rotary}};

}  // namespace
}  // namespace intel_ext::ops
