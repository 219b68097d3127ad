#include "runtime/weight_cache.h"

#include <ATen/DimVector.h>
#include <torch/headeronly/version.h>

#include <chrono>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "runtime/memory.h"
#include "runtime/singleton.h"

namespace intel_ext {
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

using Clock = std::chrono::steady_clock;

// The hook runs as a write begins, and nothing marks the end of one through `.data`. So after a
// write by another thread, a weight must stay untouched for this long before a copy is kept.
constexpr auto kSettling = std::chrono::seconds(1);

struct Copy {
  View view;
  Form form;
  Version version;
  at::Tensor tensor;
  std::shared_ptr<void> life = std::make_shared<char>();  // which tickets watch
};

struct Record {
  void forget() {
    copies.clear();
    epoch = 0;
  }

  c10::DeleterFnPtr deleter = nullptr;  // the allocation's own
  uint64_t epoch = 0;                   // new each time it is armed, and 0 after a write
  bool awaits_hook = false;
  std::optional<std::thread::id> writer;  // the last
  std::optional<Clock::time_point> settles_at;
  bool was_reused = false;
  std::vector<Copy> copies;
};

struct Cache {
  std::mutex mutex;
  std::unordered_map<const void*, Record> records;  // by the address of the allocation
  uint64_t epochs = 0;
  std::unordered_multimap<const c10::StorageImpl*, WeakTensor> loans;
  size_t most_loans = 0;  // before those that have ended are swept out
};

Cache& cache() { return singleton<Cache>(); }

// This and the other functions on records need the lock.
Record* record_of(const c10::StorageImpl& storage) {
  const auto found = cache().records.find(storage.data());
  return found == cache().records.end() ? nullptr : &found->second;
}

// Stands in for a watched allocation's deleter.
void free_watched(void* data) {
  std::unique_lock lock(cache().mutex);
  const auto entry = cache().records.extract(data);
  lock.unlock();
  entry.mapped().deleter(data);
  if (entry.mapped().was_reused) PoolLease::note_end_of_model();
}

// Torch calls this on the next mutable access to a watched storage, and then forgets it.
void note_write(c10::StorageImpl* storage) {
  const std::lock_guard lock(cache().mutex);
  if (Record* record = record_of(*storage)) {
    record->forget();
    record->awaits_hook = false;
    record->writer = std::this_thread::get_id();
  }
}

// Before torch 2.13 there is no hook, and so no copy is kept.
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 13
constexpr bool kHasHooks = true;
bool is_hooked(const c10::StorageImpl& storage) { return storage.has_materializer(); }
void set_hook(c10::StorageImpl& storage, decltype(&note_write) hook) {
  storage.clear_materializer();
  if (hook) storage.set_materializer(hook);
}
#else
constexpr bool kHasHooks = false;
bool is_hooked(const c10::StorageImpl&) { return false; }
void set_hook(c10::StorageImpl&, decltype(&note_write)) {}
#endif

bool has_loans(const c10::StorageImpl& storage) {
  const auto [first, end] = cache().loans.equal_range(&storage);
  return std::any_of(first, end, [](const auto& loan) { return !loan.second.expired(); });
}

// Other memory has owners that may write to it unseen, and no deleter that we could stand in for.
bool is_watchable(const c10::StorageImpl& storage) {
  const c10::DataPtr& pointer = storage.data_ptr();
  return kHasHooks && pointer && pointer.get() == pointer.get_context() && !has_loans(storage);
}

// The storage's record, if nothing was written since it was last armed.
Record* armed_record(const c10::StorageImpl& storage) {
  Record* record = record_of(storage);
  return record && record->epoch != 0 && is_hooked(storage) ? record : nullptr;
}

// Watches the storage from now on. Null if that cannot be done now.
Record* arm(c10::StorageImpl& storage, std::unique_lock<std::mutex>& lock) {
  if (Record* record = armed_record(storage)) return record;
  if (is_hooked(storage) && !record_of(storage) && is_watchable(storage)) {
    // It is from before a resize. A mutable access runs and removes it.
    lock.unlock();
    storage.mutable_data();
    lock.lock();
  }
  Record* record = record_of(storage);
  // A hook that has run is about to be removed, by the thread that it ran on.
  if (!is_watchable(storage) || (is_hooked(storage) && !(record && record->awaits_hook)))
    return nullptr;

  if (!record) {
    c10::DataPtr& pointer = storage._mutable_data_ptr_no_checks();
    record = &cache().records[pointer.get()];
    record->deleter = pointer.get_deleter();
    TORCH_INTERNAL_ASSERT(pointer.compare_exchange_deleter(record->deleter, free_watched));
  }
  record->copies.clear();
  record->epoch = ++cache().epochs;
  record->awaits_hook = true;
  record->settles_at.reset();
  if (record->writer && record->writer != std::this_thread::get_id())
    record->settles_at = Clock::now() + kSettling;
  set_hook(storage, note_write);
  return record;
}

bool has_settled(Record& record, c10::StorageImpl& storage) {
  if (record.settles_at && Clock::now() >= *record.settles_at) {
    record.settles_at.reset();
    // Torch does not lock, and the writer may have undone half of the hook.
    set_hook(storage, note_write);
  }
  return !record.settles_at;
}

// Overlapping views could otherwise pile up copies without bound.
void make_room(std::vector<Copy>& copies, const View& view, const Form& form,
               size_t storage_bytes) {
  std::erase_if(copies, [&](const Copy& copy) {
    Form sibling = form;
    sibling.kind = copy.form.kind;
    sibling.phase = copy.form.phase;
    // A convolution and a transposed one may share a weight, as in a tied autoencoder.
    const bool is_alike =
        (copy.form.sizes[0] == 0) == (form.sizes[0] == 0) || copy.form.dtype != form.dtype;
    return copy.view == view && is_alike && (copy.form == form || copy.form != sibling);
  });
  std::vector<View> others;  // the oldest first
  size_t bytes = view.bytes;
  for (const Copy& copy : copies) {
    if (copy.view == view || std::ranges::count(others, copy.view)) continue;
    others.push_back(copy.view);
    bytes += copy.view.bytes;
  }
  for (auto other = others.begin(); other != others.end() && bytes > storage_bytes; ++other) {
    std::erase_if(copies, [&](const Copy& copy) { return copy.view == *other; });
    bytes -= other->bytes;
  }
}

c10::StorageImpl& storage_of(const at::Tensor& weight) {
  return *weight.storage().unsafeGetStorageImpl();
}

bool has_cpu_storage(const at::Tensor& weight) { return weight.is_cpu() && weight.has_storage(); }

}  // namespace

at::Tensor prepared_weight(const at::Tensor& weight, const Form& form, bool keep,
                           c10::function_ref<at::Tensor()> make, std::optional<Ticket>* ticket) {
  if (!keep || !has_cpu_storage(weight)) return make();
  c10::StorageImpl& storage = storage_of(weight);
  const View view(weight);

  // Armed first, so that a write while the copy is made is noticed too.
  std::unique_lock lock(cache().mutex);
  Record* record = arm(storage, lock);
  if (!record || !has_settled(*record, storage)) {
    lock.unlock();
    return make();
  }
  for (const Copy& copy : record->copies) {
    if (copy.form != form || copy.view != view || copy.version.now() != copy.version.value)
      continue;
    record->was_reused = true;
    if (ticket)
      *ticket = Ticket{copy.life, copy.version, WeakTensor(copy.tensor.getIntrusivePtr())};
    return copy.tensor;
  }
  const uint64_t epoch = record->epoch;
  const Version version(weight);
  lock.unlock();

  at::Tensor made = make();
  lock.lock();
  if (record = armed_record(storage); record && record->epoch == epoch) {
    make_room(record->copies, view, form, storage.nbytes());
    record->copies.push_back({view, form, version, made});
  }
  return made;
}

bool can_be_watched(const at::Tensor& weight) {
  const std::lock_guard lock(cache().mutex);
  return has_cpu_storage(weight) && is_watchable(storage_of(weight));
}

void note_loan(const at::Tensor& alias) {
  if (!has_cpu_storage(alias)) return;
  Cache& c = cache();
  const std::lock_guard lock(c.mutex);
  if (c.loans.size() >= c.most_loans) {
    std::erase_if(c.loans, [](const auto& loan) { return loan.second.expired(); });
    c.most_loans = 2 * c.loans.size() + 16;
  }
  c.loans.emplace(&storage_of(alias), WeakTensor(alias.getIntrusivePtr()));
  if (Record* record = armed_record(storage_of(alias))) record->forget();
}

bool is_on_loan(const at::Tensor& tensor) {
  const std::lock_guard lock(cache().mutex);
  return has_cpu_storage(tensor) && has_loans(storage_of(tensor));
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
  const std::lock_guard lock(cache().mutex);
  Record* record = has_cpu_storage(weight) ? record_of(storage_of(weight)) : nullptr;
  if (!record || !record->awaits_hook) return;
  record->forget();
  record->awaits_hook = false;
  set_hook(storage_of(weight), nullptr);
}

}  // namespace intel_ext
