// A quantized matrix's rows as floats: an embedding's lookup, and the weight for a backward pass.

#include <ATen/TensorSubclassLikeUtils.h>

#include "cpu/quantized.h"
#include "ops/host.h"
#include "ops/quantized/call.h"

namespace intel_ext::ops {
namespace {

struct StoredMatrix {
  const uint8_t *levels, *zeros;
  const void* scales;
  at::ScalarType scale_dtype;
  int64_t outputs, inputs, group_size, panel_bytes;

  float scale(int64_t index) const {
    return scale_dtype == at::kFloat  ? static_cast<const float*>(scales)[index]
           : scale_dtype == at::kHalf ? float(static_cast<const at::Half*>(scales)[index])
                                      : float(static_cast<const at::BFloat16*>(scales)[index]);
  }

  void read(int64_t row, float* to) const {
    using cpu::kBlockInputs, cpu::kPanelOutputs;
    const int64_t panel = row / kPanelOutputs, lane = row % kPanelOutputs;
    const int64_t groups = group_size ? (inputs - 1) / group_size + 1 : 1;
    const uint8_t* quad = levels + panel * panel_bytes + 4 * lane;
    for (int64_t k = 0; k < inputs; k += kBlockInputs) {
      const int64_t group =
          (panel * groups + (group_size ? k / group_size : 0)) * kPanelOutputs + lane;
      int8_t block[kBlockInputs];
      for (int i = 0; i < kBlockInputs; i += zeros ? 8 : 4, quad += 4 * kPanelOutputs) {
        uint32_t bits;
        std::memcpy(&bits, quad, 4);
        const uint32_t halves[2] = {bits & 0x0f0f0f0f, bits >> 4 & 0x0f0f0f0f};
        zeros ? std::memcpy(block + i, halves, 8) : std::memcpy(block + i, &bits, 4);
      }
      const float factor = scale(group), zero = zeros ? zeros[group] : 0;
      for (int64_t i = 0, count = std::min(kBlockInputs, inputs - k); i < count; ++i)
        to[k + i] = (block[i] - zero) * factor;
    }
  }
};

}  // namespace

OptionalTensor dequantize_cpu(Emitter& emit, const QuantizedWeight& w, const OptionalTensor& rows) {
  const auto is_dense = [](const at::Tensor& t) {
    return t.is_cpu() && !at::isTensorSubclassLike(t) && t.is_contiguous() && is_within_storage(t);
  };
  if (w.shape.size() != 2 || w.groups != 1 || !is_plain(w.scale) || !is_dense(w.scale) ||
      !is_dense(w.levels) || (given(w.zero) && !is_dense(*w.zero)) ||
      (given(rows) && !is_plain_index(*rows)))
    return {};
  const StoredMatrix matrix = {static_cast<const uint8_t*>(w.levels.const_data_ptr()),
                               given(w.zero) ? w.zero->const_data_ptr<uint8_t>() : nullptr,
                               w.scale.const_data_ptr(),
                               w.scale.scalar_type(),
                               w.shape[0],
                               w.shape[1],
                               w.group_size,
                               w.levels.numel() / w.levels.size(0)};
  const int64_t count = given(rows) ? rows->numel() : matrix.outputs;
  const int64_t* wanted = given(rows) ? rows->const_data_ptr<int64_t>() : nullptr;
  check_size("intel_ext::dequantize", {count, matrix.inputs}, at::kFloat);
  at::Tensor out = emit.result({count, matrix.inputs}, at::kFloat);
  emit.launch([matrix, count, wanted, to = out.mutable_data_ptr<float>()] {
    for (const int64_t row : std::span(wanted, wanted ? count : 0))
      TORCH_CHECK_INDEX(0 <= row && row < matrix.outputs, "index out of range in self");
    const int64_t bytes = matrix.inputs * sizeof(float);
    share_bytes(count * bytes, [&](int64_t at, int64_t end) {
      for (int64_t i = at / bytes; i < end / bytes; ++i)
        matrix.read(wanted ? wanted[i] : i, to + i * matrix.inputs);
    });
  });
  return out;
}

}  // namespace intel_ext::ops
