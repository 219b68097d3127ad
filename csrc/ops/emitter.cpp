#include "ops/emitter.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/strides.h>

#include "cpu/runtime.h"
#include "runtime/memory.h"

namespace intel_ext::ops {

bool Steps::repeat() const {
  c10::SmallVector<at::Tensor, 2> held;  // another thread may drop a copy meanwhile
  for (const Ticket& ticket : weights) {
    if (!held.emplace_back(ticket.redeem()).defined()) return false;
  }
  return std::ranges::all_of(calls, [](const auto& call) { return call(); });
}

Emitter& Emitter::at_once() {
  thread_local Emitter emitter(nullptr, {}, /*in_script=*/true);
  emitter.wanted_ = 0;
  return emitter;
}

at::Tensor Emitter::result(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype));
  const size_t offset = wanted_;
  wanted_ = offset + (bytes + cpu::kCacheLine - 1) / cpu::kCacheLine * cpu::kCacheLine;
  if (bytes == 0 || offset + bytes > place_.size()) {
    steps_ = nullptr;
    return empty_result(sizes, strides, dtype);
  }
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, {&place_[offset], at::kCPU});
  at::Tensor placed = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKey::CPU, c10::scalarTypeToTypeMeta(dtype));
  placed.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return placed;
}

at::Tensor Emitter::result(at::IntArrayRef sizes, at::ScalarType dtype) {
  return result(sizes, c10::contiguous_strides(sizes), dtype);
}

at::Tensor Emitter::weight(const at::Tensor& weight, const Form& form, bool keep,
                           c10::function_ref<at::Tensor()> make) {
  if (!steps_) return prepared_weight(weight, form, keep, make);
  std::optional<Ticket> ticket;
  at::Tensor copy = prepared_weight(weight, form, keep, make, &ticket);
  if (ticket && steps_) {
    steps_->weights.push_back(*std::move(ticket));
  } else {
    once();
  }
  return copy;
}

}  // namespace intel_ext::ops
