#include "replay/recording.h"

#include "runtime/memory.h"

namespace intel_ext::replay {

std::optional<Tensors> Recording::replay(c10::ArrayRef<at::Tensor> inputs,
                                         c10::function_ref<void()> after_step) const {
  // Another thread may drop a copy meanwhile.
  std::vector<c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> held;
  held.reserve(kept_copies_.size());
  for (const auto& copy : kept_copies_) {
    if (!held.emplace_back(copy.lock())) return {};
  }

  const at::Tensor workspace = empty_result({workspace_bytes_}, at::kByte);
  c10::SmallVector<const void*, 8> bases = {workspace.const_data_ptr()};
  for (const at::Tensor& input : inputs) bases.push_back(input.const_data_ptr());
  Tensors outputs;
  for (const Output& output : outputs_) {
    const at::Tensor& made = outputs.emplace_back(empty_result({output.elements}, output.dtype));
    bases.push_back(made.const_data_ptr());
    made.unsafeGetTensorImpl()->set_sizes_and_strides(output.sizes, output.strides, output.offset);
  }

  const int32_t* base = bases_.data();
  for (ops::Step step : steps_) {
    ops::for_each_pointer(step, [&](const void*& pointer) {
      if (*base != kAbsolute) {
        pointer = static_cast<const char*>(bases[*base]) + reinterpret_cast<uintptr_t>(pointer);
      }
      ++base;
    });
    if (!ops::run(step)) return {};
    after_step();
  }
  return outputs;
}

}  // namespace intel_ext::replay
