// Formulas that language models write out in several stock ops, each as one kernel. They decline
// under autocast, and for shapes or dtypes that would broadcast or promote.

#include "ops/language.h"

#include <ATen/ExpandUtils.h>
#include <ATen/autocast_mode.h>

#include "cpu/language.h"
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

}  // namespace

bool fits_rms_norm(const at::Tensor& input, const at::Tensor& weight) {
  return are_rows_of_one_dtype({&input, &weight}) && input.is_contiguous() &&
         weight.sizes() == at::IntArrayRef{input.size(-1)};
}

at::Tensor rms_norm(Emitter& emit, cpu::Addends addends, const at::Tensor& input,
                    const at::Tensor& weight, double epsilon) {
  INTEL_EXT_RECORD("rms_norm");
  at::Tensor out = emit.result(input.sizes(), input.scalar_type());
  const cpu::RmsNorm norm = {input.const_data_ptr(),         weight.const_data_ptr(),
                             out.mutable_data_ptr(),         dtype_of(input),
                             input.numel() / weight.numel(), weight.numel(),
                             static_cast<float>(epsilon)};
  emit.launch([norm, addends] { kernels().rms_norm(norm, addends, threads()); });
  return out;
}

bool fits_rotary(const at::Tensor& input, const at::Tensor& cosines, const at::Tensor& sines,
                 std::optional<int64_t> low_end, std::optional<int64_t> high_start) {
  const auto spreads = [&](const at::Tensor& t) {
    return t.dim() == 4 && t.size(3) == input.size(3) &&
           at::is_expandable_to(t.sizes(), input.sizes());
  };
  return are_rows_of_one_dtype({&input, &cosines, &sines}) && input.dim() == 4 &&
         input.size(3) % 2 == 0 && low_end == input.size(3) / 2 && high_start == low_end &&
         input.is_non_overlapping_and_dense() && spreads(cosines) && spreads(sines);
}

at::Tensor rotary(Emitter& emit, const at::Tensor& input, const at::Tensor& cosines,
                  const at::Tensor& sines, bool passes_back) {
  INTEL_EXT_RECORD("rotary");
  const auto broadcast = [](const at::Tensor& t) {
    const auto stride = [&](int axis) { return t.size(axis) == 1 ? 0 : t.stride(axis); };
    return cpu::Heads{t.const_data_ptr(), dtype_of(t), stride(0), stride(1), stride(2)};
  };
  at::Tensor out = emit.result(input.sizes(), input.strides(), input.scalar_type());
  const cpu::Rotary turn = {broadcast(input), broadcast(cosines), broadcast(sines),
                            broadcast(out),   input.size(0),      input.size(1),
                            input.size(2),    input.size(3),      passes_back};
  emit.launch([turn] { kernels().rotary(turn, threads()); });
  return out;
}

namespace {

// `dtype` is what the normalized rows are rounded to.
OptionalTensor written_rms_norm(Emitter& emit, cpu::Addends addends, const at::Tensor& input,
                                const at::Tensor& weight, double epsilon, at::ScalarType dtype) {
  if (dtype != input.scalar_type() || !fits_rms_norm(input, weight)) return {};
  return rms_norm(emit, addends, input, weight, epsilon);
}

OptionalTensor stock_rms_norm(Emitter& emit, cpu::Addends addends, const at::Tensor& input,
                              at::IntArrayRef shape, const OptionalTensor& weight,
                              std::optional<double> epsilon) {
  if (!given(weight) || !epsilon || shape != weight->sizes()) return {};
  return written_rms_norm(emit, addends, input, *weight, *epsilon, input.scalar_type());
}

OptionalTensor written_rotary(Emitter& emit, const at::Tensor& input, const at::Tensor& cosines,
                              const at::Tensor& sines, std::optional<int64_t> low_end,
                              std::optional<int64_t> high_start) {
  if (!fits_rotary(input, cosines, sines, low_end, high_start)) return {};
  return rotary(emit, input, cosines, sines, /*passes_back=*/false);
}

const Row kLanguageRows[] = {{"aten::rms_norm", without_sum(stock_rms_norm)},
                             {"program::add_rms_norm.stock", with_sum(stock_rms_norm)},
                             {"program::rms_norm", without_sum(written_rms_norm)},
                             {"program::add_rms_norm", with_sum(written_rms_norm)},
                             {"program::rotary", written_rotary}};

}  // namespace
}  // namespace intel_ext::ops
