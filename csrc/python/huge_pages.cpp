// Moves a model's weights side by side into huge pages.
//
// A token reads each weight once. On small pages the hardware's prefetch stops every 4 KB, and the
// TLB forgets everything else: two Zen 3 cores read 29 GB/s from those, and 39 from huge ones.

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <unordered_map>

#include "cpu/runtime.h"
#include "python/bindings.h"
#include "runtime/weight_cache.h"

namespace intel_ext::python {
namespace {

// One mapping, which goes with the last of its weights.
struct Slab {
  Slab(void* start, size_t bytes) : start(start), bytes(bytes) {}
  Slab(const Slab&) = delete;
  ~Slab() { munmap(start, bytes); }

  void* start;
  size_t bytes;
};

// Lies just ahead of each weight, since the weight cache gives a deleter nothing but the address.
struct alignas(cpu::kCacheLine) Header {
  std::shared_ptr<Slab> slab;
  size_t bytes;
};

uintptr_t aligned_up(uintptr_t number, uintptr_t unit) { return (number + unit - 1) / unit * unit; }

void free_from_slab(void* data) {
  const Header header = std::move(static_cast<Header*>(data)[-1]);
  const uintptr_t page = getpagesize(), start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = aligned_up(start, page), end = (start + header.bytes) / page * page;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
}

// Each of `weights` comes once. Memory that torch does not own alone stays where it is, and so does
// everything if there is no room.
void gather_weights(const std::vector<at::Tensor>& weights) {
  std::vector<c10::Storage> storages;
  std::unordered_map<const c10::StorageImpl*, size_t> holders;
  for (const at::Tensor& weight : weights) ++holders[weight.storage().unsafeGetStorageImpl()];
  const auto room_for = [](const c10::Storage& storage) {
    return sizeof(Header) + aligned_up(storage.nbytes(), cpu::kCacheLine);
  };
  size_t bytes = 0;
  for (const at::Tensor& weight : weights) {
    const c10::StorageImpl* const storage = weight.storage().unsafeGetStorageImpl();
    // Another holder may be a slice of the storage, which keeps its address.
    const size_t known = std::exchange(holders[storage], 0) + !!storage->pyobj_slot()->load_pyobj();
    if (weight.storage().use_count() <= known && can_be_watched(weight) &&
        storage->data_ptr().get_deleter() != free_from_slab) {
      bytes += room_for(storages.emplace_back(weight.storage()));
    }
  }
  if (bytes < 4 * cpu::kHugePage || cpu::kSanitized) return;
  const size_t mapped = bytes + cpu::kHugePage;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return;
  const auto slab = std::make_shared<Slab>(start, mapped);
  char* next =
      reinterpret_cast<char*>(aligned_up(reinterpret_cast<uintptr_t>(start), cpu::kHugePage));
  madvise(next, bytes, MADV_HUGEPAGE);
  size_t freed = 0;
  for (const c10::Storage& storage : storages) {
    void* data = new (next) Header{slab, storage.nbytes()} + 1;
    std::memcpy(data, storage.data(), storage.nbytes());
    storage.set_data_ptr({data, data, free_from_slab, at::kCPU});
    next += room_for(storage);
#if defined(__GLIBC__)
    // Or the heap would keep the old copies' pages.
    if ((freed += storage.nbytes()) > bytes / 16 || &storage == &storages.back())
      malloc_trim(0), freed = 0;
#endif
  }
}

}  // namespace

void bind_huge_pages(py::module_& module) { module.def("gather_weights", gather_weights); }

}  // namespace intel_ext::python
