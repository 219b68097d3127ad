// Private copies of weights in the form that a kernel reads, kept until the weight changes.
//
// We watch a weight through its storage's materializer hook, which torch calls on any mutable
// access, through `.data` too. So weights must be read here through `const_data_ptr`. Version
// counters alone miss `.data` and fused optimizers. Copy-on-write, which uses the same hook, breaks
// when a storage is resized, and frees memory under a reader when two threads race. A weight's
// copies differ in nothing but their kind and phase, and are freed with its storage. It has more
// than one only for Winograd's `transformed` filters, or if layers of different geometry share it.
#pragma once

#include <c10/util/FunctionRef.h>

#include "intel_ext/api.h"

namespace intel_ext {

// What a copy depends on besides the weight.
struct Form {
  enum class Kind { panels, int16, transformed, onednn, survey } kind;
  at::ScalarType dtype;
  const void* kernels = nullptr;
  int64_t groups = 1;
  bool needs_panels = false;
  // The shape that a quantized weight stands for, or a transposed convolution's strides.
  std::array<int64_t, 3> sizes = {};
  int64_t phase = 0;  // of the latter, whose taps each lie in one phase's copy

  bool operator==(const Form&) const = default;
};

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

// A version counter and what it read. Most writes raise it when they end.
struct Version {
  explicit Version(const at::Tensor& t)
      : counter(t.unsafeGetTensorImpl()->version_counter()), value(now()) {}
  uint32_t now() const { return counter.enabled() ? counter.current_version() : 0; }

  mutable c10::VariableVersion counter;  // `enabled` is not const
  uint32_t value;
};

// Finds a kept copy again without the cache's lock, and does not keep it alive.
struct Ticket {
  // Undefined once the cache would no longer give this copy.
  at::Tensor redeem() const {
    return entry.expired() || version.now() != version.value ? at::Tensor()
                                                             : at::Tensor(copy.lock());
  }

  std::weak_ptr<void> entry;
  Version version;
  WeakTensor copy;
};

// The kept copy, or else `make()`, which is kept if `keep` and the weight `can_be_watched`. Only a
// copy that was there already comes with a `ticket`.
at::Tensor prepared_weight(const at::Tensor& weight, const Form& form, bool keep,
                           c10::function_ref<at::Tensor()> make,
                           std::optional<Ticket>* ticket = nullptr);

// False for memory that torch does not own alone: mapped files, NumPy arrays, shared memory, and
// what is on loan.
INTEL_EXT_API bool can_be_watched(const at::Tensor& weight);

// Another library holds `alias`, and may write to its storage unseen for as long as it lives.
INTEL_EXT_API void note_loan(const at::Tensor& alias);
INTEL_EXT_API bool is_on_loan(const at::Tensor& tensor);

// The size of the copies kept for this weight's storage.
INTEL_EXT_API int64_t kept_bytes(const at::Tensor& weight);

INTEL_EXT_API void drop_kept_copies(const at::Tensor& weight);

}  // namespace intel_ext
