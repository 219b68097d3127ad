#include "runtime/memory.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/strides.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <atomic>
#include <map>
#include <mutex>

#include "cpu/runtime.h"
#include "runtime/singleton.h"

namespace intel_ext {
namespace {

// ResNet-50 at batch 32 fits.
constexpr size_t kUsualBytes = size_t{512} << 20;
// ResNet-50 trains in it at batch 96.
constexpr size_t kTrainingBytes = size_t{8} << 30;
// malloc keeps smaller blocks by itself.
constexpr size_t kSmallestBlock = 32 << 10;
// Linux hands out addresses downwards. The range starts this far below them and grows upwards, so
// it needs no reservation, which would count against `ulimit`.
constexpr uintptr_t kDistance = uintptr_t{256} << 30;
// Under a limit on memory, the range takes no more than one such share of it.
constexpr size_t kSharesOfLimit = 16;

thread_local int training = 0;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// Advises the huge pages that lie wholly inside the range.
void advise(const void* start, size_t bytes, int advice) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t first = round_up(address, cpu::kHugePage);
  const uintptr_t end = (address + bytes) / cpu::kHugePage * cpu::kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, advice);
}

// Exactly there, unless `place` is null. Null if that fails.
char* map_pages(char* place, size_t bytes) {
  void* range = mmap(place, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (range == MAP_FAILED) return nullptr;
  if (!place || range == place) return static_cast<char*>(range);
  munmap(range, bytes);
  return nullptr;
}

size_t most_bytes() {
  size_t most = training ? kTrainingBytes : kUsualBytes;
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    rlimit limit;
    if (getrlimit(resource, &limit) == 0) most = std::min(most, limit.rlim_cur / kSharesOfLimit);
  }
  return most;
}

class Arena {
 public:
  std::mutex mutex;

  static Arena& get() { return singleton<Arena>(); }

  // Null if there is no room.
  void* take(size_t bytes) {
    bytes = round_up(bytes, cpu::kCacheLine);
    const std::lock_guard lock(mutex);
    is_draining_ = false;
    auto gap = std::ranges::find_if(gaps_, [&](const auto& g) { return g.second >= bytes; });
    if (gap == gaps_.end()) {
      if (!grow_to_fit(bytes)) return nullptr;
      gap = std::prev(gaps_.end());
    }
    const auto [start, size] = *gap;
    blocks_.emplace(start, bytes);
    auto entry = gaps_.extract(gap);
    if (size > bytes) {
      entry.key() = start + bytes;
      entry.mapped() = size - bytes;
      gaps_.insert(std::move(entry));
    }
    return start;
  }

  void give_back(void* start) {
    const std::lock_guard lock(mutex);
    const auto gap = join(gaps_.insert(blocks_.extract(static_cast<char*>(start))).position);
    if (is_draining_) release(gap);
  }

  bool holds(const void* data) const {
    return reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(first_) < mapped_;
  }

  void trim() {
    const std::lock_guard lock(mutex);
    drain();
  }

  // Otherwise the child would keep every page that the parent goes on to write to.
  void after_fork() { drain(); }

 private:
  using Sizes = std::map<char*, size_t>;  // by address
  friend Arena& singleton<Arena>();

  Arena() {
    char* probe = map_pages(nullptr, 1);
    if (!probe) return;
    munmap(probe, 1);
    const uintptr_t usual = reinterpret_cast<uintptr_t>(probe);
    const uintptr_t start = usual - std::min(kDistance, usual / 4);
    first_ = reinterpret_cast<char*>(round_up(start, cpu::kHugePage));
  }

  bool is_last(Sizes::iterator gap) const { return gap->first + gap->second == first_ + mapped_; }

  Sizes::iterator join(Sizes::iterator gap) {
    const auto join_next = [&](Sizes::iterator earlier) {
      const auto next = std::next(earlier);
      if (next == gaps_.end() || earlier->first + earlier->second != next->first) return false;
      earlier->second += next->second;
      gaps_.erase(next);
      return true;
    };
    join_next(gap);
    if (gap == gaps_.begin()) return gap;
    const auto earlier = std::prev(gap);
    return join_next(earlier) ? earlier : gap;
  }

  bool grow_to_fit(size_t bytes) {
    if (!gaps_.empty() && is_last(std::prev(gaps_.end()))) bytes -= gaps_.rbegin()->second;
    bytes = round_up(bytes, cpu::kHugePage);
    char* end = first_ + mapped_;
    if (!first_ || mapped_ + bytes > most_bytes() || !map_pages(end, bytes)) return false;
    madvise(end, bytes, MADV_HUGEPAGE);
    mapped_ += bytes;
    join(gaps_.emplace(end, bytes).first);
    return true;
  }

  void release(Sizes::iterator gap) {
    if (!is_last(gap)) return advise(gap->first, gap->second, MADV_DONTNEED);
    const size_t kept = round_up(gap->first - first_, cpu::kHugePage), idle = mapped_ - kept;
    mapped_ = kept;  // first, since another thread may be handed those addresses
    if (idle) munmap(first_ + kept, idle);
    if ((gap->second -= idle) == 0) gaps_.erase(gap);
  }

  void drain() {
    if (std::exchange(is_draining_, true)) return;
    for (auto gap = gaps_.begin(); gap != gaps_.end();) release(gap++);
  }

  char* first_ = nullptr;
  std::atomic<size_t> mapped_ = 0;
  bool is_draining_ = false;  // nothing was taken since the last trim, so nothing is kept
  Sizes gaps_, blocks_;
};

// A fork takes the singletons' locks newest first. The weight cache frees blocks under its own, so
// the arena must be the older.
[[maybe_unused]] const Arena& made_on_loading = Arena::get();

std::atomic<int64_t> leases = 0;

// What the range holds idle must never be the reason that torch's allocator fails.
c10::DataPtr allocate_from(c10::Allocator* allocator, size_t bytes) {
  try {
    return allocator->allocate(bytes);
  } catch (const c10::Error&) {
    Arena::get().trim();
    return allocator->allocate(bytes);
  }
}

void free_block(void* data) {
  c10::profiledCPUMemoryReporter().Delete(data);
  Arena::get().give_back(data);
}

c10::DataPtr take_block(size_t bytes) {
  const bool fits = bytes >= kSmallestBlock && bytes <= kTrainingBytes;
  void* data = fits && !cpu::kSanitized ? Arena::get().take(bytes) : nullptr;
  if (data == nullptr) return {};
  c10::profiledCPUMemoryReporter().New(data, bytes);
  return {data, data, free_block, at::kCPU};
}

// Stands in front of torch's allocator, and passes on whatever is not asked for during our calls.
struct StockAllocator final : c10::Allocator {
  static inline c10::Allocator* stock = nullptr;
  static inline PoolUse (*use)() = nullptr;

  c10::DataPtr allocate(size_t bytes) override {
    if (const PoolUse now = bytes >= kSmallestBlock ? use() : PoolUse::none; now != PoolUse::none) {
      std::optional<TrainingMemory> growing;
      if (now == PoolUse::training) growing.emplace();
      if (c10::DataPtr block = take_block(bytes)) return block;
    }
    return allocate_from(stock, bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* data) {
      Arena::get().holds(data) ? free_block(data) : stock->raw_deallocate(data);
    };
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

struct ResultAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr block = take_block(bytes);
    return block ? std::move(block) : allocate_from(c10::GetCPUAllocator(), bytes);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

c10::Allocator& result_allocator() {
  static auto* allocator = new ResultAllocator;
  return *allocator;
}

at::Tensor empty_result(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  return at::detail::empty_strided_generic(sizes, strides, &result_allocator(),
                                           c10::DispatchKeySet(c10::DispatchKey::CPU), dtype);
}

at::Tensor empty_result(at::IntArrayRef sizes, at::ScalarType dtype) {
  return empty_result(sizes, c10::contiguous_strides(sizes), dtype);
}

TrainingMemory::TrainingMemory() { ++training; }
TrainingMemory::~TrainingMemory() { --training; }

at::Tensor empty_bytes(int64_t bytes) {
  at::Tensor tensor =
      at::detail::empty_generic({bytes}, c10::GetDefaultCPUAllocator(),
                                c10::DispatchKeySet(c10::DispatchKey::CPU), at::kByte, {});
  advise(tensor.const_data_ptr(), bytes, MADV_HUGEPAGE);
  return tensor;
}

void pool_stock_results(PoolUse (*use)()) {
  static std::once_flag once;
  std::call_once(once, [&] {
    // An allocator that the user has put there stays in charge.
    if (c10::GetCPUAllocator() != c10::GetDefaultCPUAllocator()) return;
    StockAllocator::stock = c10::GetDefaultCPUAllocator();
    StockAllocator::use = use;
    c10::SetCPUAllocator(new StockAllocator);
  });
}

void trim_result_memory() { Arena::get().trim(); }

PoolLease::PoolLease() { ++leases; }

PoolLease::~PoolLease() {
  --leases;
  trim_result_memory();
}

void PoolLease::note_end_of_model() {
  if (leases == 0) trim_result_memory();
}

}  // namespace intel_ext
