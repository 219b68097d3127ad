#include "program/stamp.h"

#include <bit>

#include "ops/host.h"

namespace intel_ext::program {
namespace {

using c10::DispatchKey;

constexpr c10::DispatchKeySet kPlainKeys({DispatchKey::CPU, DispatchKey::ADInplaceOrView,
                                          DispatchKey::AutogradCPU, DispatchKey::AutocastCPU});

enum Tag : int64_t { kNone = -16, kBool, kInt, kFloat, kList, kDevice, kTensor };

}  // namespace

bool holds_tensor(const IValue& value) {
  return value.isTensor() ||
         (value.isList() && std::ranges::any_of(value.toListRef(), holds_tensor));
}

bool is_traced_number(const IValue& value) {
  if (!value.isTensor()) return false;
  const at::Tensor& t = value.toTensor();
  return t.defined() && t.is_cpu() && t.dim() == 0 && !t.requires_grad() &&
         (t.scalar_type() == at::kDouble || t.scalar_type() == at::kLong);
}

inline void Stamp::note(int64_t fact) {
  if (next_ == facts_.size()) {
    facts_.push_back(fact);
    differs_ = true;
  } else {
    differs_ |= std::exchange(facts_[next_], fact) != fact;
  }
  ++next_;
}

bool Stamp::note(const IValue& value) {
  const auto all = [&](auto... facts) { return (note(static_cast<int64_t>(facts)), ...), true; };
  if (value.isTensor()) {
    const c10::TensorImpl& t = *value.toTensor().unsafeGetTensorImpl();
    if ((t.key_set() | kPlainKeys) != kPlainKeys || !t.has_storage()) return false;
    const c10::StorageImpl& storage = *t.unsafe_storage().unsafeGetStorageImpl();
    const int64_t kind = (t.dim() << 8 | static_cast<int64_t>(t.dtype().toScalarType())) << 1;
    all(kTensor, kind | t.requires_grad(), reinterpret_cast<intptr_t>(storage.data()),
        storage.nbytes(), t.storage_offset());
    for (const int64_t size : t.sizes()) note(size);
    for (const int64_t stride : t.strides()) note(stride);
    return !differs_ || ops::is_within_storage(value.toTensor());
  }
  if (value.isInt()) return all(kInt, value.toInt());
  if (value.isList()) {
    all(kList, value.toListRef().size());
    return std::ranges::all_of(value.toListRef(), [&](const IValue& item) { return note(item); });
  }
  if (value.isBool()) return all(kBool, value.toBool());
  if (value.isDouble()) return all(kFloat, std::bit_cast<int64_t>(value.toDouble()));
  if (value.isDevice()) return all(kDevice, value.toDevice().type(), value.toDevice().index());
  return value.isNone() && all(kNone);
}

Stamp::Change Stamp::update(const IValue& value) {
  next_ = 0;
  differs_ = false;
  if (!note(value)) {
    facts_.clear();
    return Change::unfit;
  }
  differs_ |= next_ != facts_.size();
  facts_.resize(next_);
  return differs_ ? Change::some : Change::none;
}

}  // namespace intel_ext::program
