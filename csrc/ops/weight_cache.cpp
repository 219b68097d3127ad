#include "ops/weight_cache.h"

#include <ATen/DimVector.h>
#include <torch/headeronly/version.h>

#include <mutex>
#include <unordered_map>
#include <vector>

#include "ops/singleton.h"
#include "ops/steps.h"

namespace intel_ext::ops {
namespace {

// Which elements of a storage a weight is.
struct View {
  explicit View(const at::Tensor& t)
      : offset(t.storage_offset()),
        sizes(t.sizes()),
        strides(t.strides()),
        dtype(t.scalar_type()),
        bytes(t.nbytes()) {}
  bool operator==(const View&) const = default;

  int64_t offset;
  at::DimVector sizes;
  at::DimVector strides;
  at::ScalarType dtype;
  size_t bytes;
};

struct Copy {
  View view;
  Form form;
  at::Tensor tensor;
};

struct Record {
  c10::DeleterFnPtr deleter = nullptr;  // the allocation's own
  uint64_t epoch = 0;                   // new each time it is armed, and 0 after a write
  std::vector<Copy> copies;
};

struct Cache {
  std::mutex mutex;
  std::unordered_map<const void*, Record> records;  // by the address of the allocation
  uint64_t epochs = 0;
};

Cache& cache() { return singleton<Cache>(); }

// Stands in for a watched allocation's deleter.
void free_watched(void* data) {
  std::unique_lock lock(cache().mutex);
  const auto entry = cache().records.extract(data);
  lock.unlock();
  note_change();
  entry.mapped().deleter(data);
}

// Torch calls this on the next mutable access to a watched storage, and then forgets it.
void note_write(c10::StorageImpl* storage) {
  const std::lock_guard lock(cache().mutex);
  const auto found = cache().records.find(storage->data());
  if (found == cache().records.end()) return;
  found->second.copies.clear();
  found->second.epoch = 0;
  note_change();
}

// Before torch 2.13 there is no hook, and so no copy is kept.
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 13
constexpr bool kHasHooks = true;
bool is_hooked(const c10::StorageImpl& storage) { return storage.has_materializer(); }
void set_hook(c10::StorageImpl& storage, decltype(&note_write) hook) {
  storage.set_materializer(hook);
}
#else
constexpr bool kHasHooks = false;
bool is_hooked(const c10::StorageImpl&) { return false; }
void set_hook(c10::StorageImpl&, decltype(&note_write)) {}
#endif

// Other memory has owners that may write to it unseen, and no deleter that we could stand in for.
bool is_watchable(const c10::StorageImpl& storage) {
  const c10::DataPtr& pointer = storage.data_ptr();
  return kHasHooks && pointer && pointer.get() == pointer.get_context();
}

// The storage's record, if nothing was written since it was last armed. Needs the lock.
Record* armed_record(const c10::StorageImpl& storage) {
  const auto found = cache().records.find(storage.data());
  const bool armed = found != cache().records.end() && found->second.epoch != 0;
  return armed && is_hooked(storage) ? &found->second : nullptr;
}

// Starts to watch the storage, and returns the epoch; or 0 if it cannot be watched now.
uint64_t arm(c10::StorageImpl& storage) {
  std::unique_lock lock(cache().mutex);
  if (const Record* record = armed_record(storage)) return record->epoch;
  if (is_hooked(storage)) {
    // A lazy clone's hook, or ours from before a resize. A mutable access runs and removes it.
    lock.unlock();
    storage.mutable_data();
    lock.lock();
  }
  if (is_hooked(storage) || !is_watchable(storage)) return 0;

  c10::DataPtr& pointer = storage._mutable_data_ptr_no_checks();
  const auto [entry, is_new] = cache().records.try_emplace(pointer.get());
  Record& record = entry->second;
  if (is_new) {
    record.deleter = pointer.get_deleter();
    TORCH_INTERNAL_ASSERT(pointer.compare_exchange_deleter(record.deleter, free_watched));
  }
  record.copies.clear();
  set_hook(storage, note_write);
  return record.epoch = ++cache().epochs;
}

// Overlapping views could otherwise pile up copies without bound.
void make_room(std::vector<Copy>& copies, const View& view, size_t storage_bytes) {
  std::erase_if(copies, [&](const Copy& copy) { return copy.view == view; });
  size_t bytes = view.bytes;
  for (const Copy& copy : copies) bytes += copy.view.bytes;
  while (!copies.empty() && bytes > storage_bytes) {
    bytes -= copies.front().view.bytes;
    copies.erase(copies.begin());
  }
}

c10::StorageImpl& storage_of(const at::Tensor& weight) {
  return *weight.storage().unsafeGetStorageImpl();
}

bool has_cpu_storage(const at::Tensor& weight) { return weight.is_cpu() && weight.has_storage(); }

}  // namespace

at::Tensor prepared_weight(const at::Tensor& weight, const Form& form, bool keep,
                           c10::function_ref<at::Tensor()> make) {
  if (!keep || !can_be_watched(weight)) {
    if (witness()) witness()->saw_other_work();
    return make();
  }
  c10::StorageImpl& storage = storage_of(weight);
  const View view(weight);
  {
    const std::lock_guard lock(cache().mutex);
    if (const Record* record = armed_record(storage)) {
      for (const Copy& copy : record->copies) {
        if (copy.form != form || copy.view != view) continue;
        if (witness()) witness()->saw_kept_copy(weight, copy.tensor);
        return copy.tensor;
      }
    }
  }
  note_change();
  // Armed first, so that a write while the copy is made is noticed too.
  const uint64_t epoch = arm(storage);
  at::Tensor made = make();
  const std::lock_guard lock(cache().mutex);
  if (Record* record = armed_record(storage); record && record->epoch == epoch) {
    make_room(record->copies, view, storage.nbytes());
    record->copies.push_back({view, form, made});
  }
  return made;
}

bool can_be_watched(const at::Tensor& weight) {
  return has_cpu_storage(weight) && is_watchable(storage_of(weight));
}

int64_t kept_bytes(const at::Tensor& weight) {
  const std::lock_guard lock(cache().mutex);
  int64_t bytes = 0;
  if (const Record* record = has_cpu_storage(weight) ? armed_record(storage_of(weight)) : nullptr) {
    for (const Copy& copy : record->copies) bytes += copy.tensor.numel() * copy.tensor.itemsize();
  }
  return bytes;
}

void drop_kept_copies(const at::Tensor& weight) {
  if (can_be_watched(weight)) storage_of(weight).mutable_data();
}

}  // namespace intel_ext::ops
