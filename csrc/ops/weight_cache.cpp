#include "ops/weight_cache.h"

#include <ATen/DimVector.h>
#include <c10/core/impl/COW.h>
#include <pthread.h>

#include <mutex>
#include <unordered_map>
#include <vector>

namespace intel_ext::ops {
namespace {

namespace cow = c10::impl::cow;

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
  uint64_t epoch = 0;                   // changes with each write that we notice
  std::vector<Copy> copies;
};

struct Cache {
  std::mutex mutex;
  std::unordered_map<const void*, Record> records;  // by the address of the allocation
  uint64_t epochs = 0;
};

// Never destroyed, since weights may be freed after static destructors have run.
Cache& cache() {
  static Cache* instance = [] {
    const auto unlock = [] { cache().mutex.unlock(); };
    pthread_atfork([] { cache().mutex.lock(); }, unlock, unlock);
    return new Cache;
  }();
  return *instance;
}

// Stands in for a watched allocation's deleter.
void free_watched(void* data) {
  std::unique_lock lock(cache().mutex);
  const auto entry = cache().records.extract(data);
  lock.unlock();
  entry.mapped().deleter(data);
}

bool is_watchable(const c10::StorageImpl& storage) {
  const c10::DataPtr& pointer = storage.data_ptr();
  return cow::is_cow_data_ptr(pointer) ||
         (pointer && pointer.get() == pointer.get_context() && cow::has_simple_data_ptr(storage));
}

// The storage's record, emptied if it was written since the last call. Needs the lock.
Record& watch(c10::StorageImpl& storage) {
  auto& records = cache().records;
  auto found = records.find(storage.data());
  if (found != records.end() && cow::is_cow_data_ptr(storage.data_ptr())) return found->second;
  if (found == records.end()) {
    // This access also ends any sharing with a lazy clone that someone else made.
    c10::DataPtr& pointer = storage.mutable_data_ptr();
    found = records.emplace(pointer.get(), Record{pointer.get_deleter(), 0, {}}).first;
    TORCH_INTERNAL_ASSERT(pointer.compare_exchange_deleter(found->second.deleter, free_watched));
  }
  found->second.copies.clear();
  found->second.epoch = ++cache().epochs;
  cow::lazy_clone_storage(storage);
  return found->second;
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

// Needs the lock.
Record* find_record(const at::Tensor& weight) {
  if (!weight.is_cpu() || !weight.has_storage()) return nullptr;
  const auto found = cache().records.find(storage_of(weight).data());
  return found == cache().records.end() ? nullptr : &found->second;
}

}  // namespace

at::Tensor prepared_weight(const at::Tensor& weight, const Form& form, bool keep,
                           c10::function_ref<at::Tensor()> make) {
  if (!keep) return make();
  c10::StorageImpl& storage = storage_of(weight);
  const View view(weight);
  std::unique_lock lock(cache().mutex);
  if (!is_watchable(storage)) {
    lock.unlock();
    return make();
  }
  const Record& before = watch(storage);
  for (const Copy& copy : before.copies) {
    if (copy.form == form && copy.view == view) return copy.tensor;
  }
  const uint64_t epoch = before.epoch;

  lock.unlock();
  at::Tensor made = make();
  lock.lock();

  Record& after = watch(storage);
  if (after.epoch == epoch) {
    make_room(after.copies, view, storage.nbytes());
    after.copies.push_back({view, form, made});
  }
  return made;
}

bool can_be_watched(const at::Tensor& weight) {
  const std::lock_guard lock(cache().mutex);
  return weight.is_cpu() && weight.has_storage() && is_watchable(storage_of(weight));
}

int64_t kept_bytes(const at::Tensor& weight) {
  const std::lock_guard lock(cache().mutex);
  int64_t bytes = 0;
  if (const Record* record = find_record(weight)) {
    for (const Copy& copy : record->copies) bytes += copy.tensor.numel() * copy.tensor.itemsize();
  }
  return bytes;
}

void drop_kept_copies(const at::Tensor& weight) {
  const std::lock_guard lock(cache().mutex);
  if (Record* record = find_record(weight)) record->copies.clear();
}

}  // namespace intel_ext::ops
