#include "ops/memory.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/strides.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <map>
#include <mutex>

#include "cpu/runtime.h"
#include "ops/singleton.h"
#include "ops/steps.h"

namespace intel_ext::ops {
namespace {

// ResNet-50 at batch 32 fits. Only the pages that were used take memory.
constexpr size_t kUsualBytes = size_t{512} << 20;
// ResNet-50 trains in it at batch 96.
constexpr size_t kTrainingBytes = size_t{8} << 30;
// malloc keeps smaller blocks by itself.
constexpr size_t kSmallestBlock = 32 << 10;

thread_local int training = 0;

// Advises the huge pages that lie wholly inside the range.
void advise(const void* start, size_t bytes, int advice) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t first = (address + cpu::kHugePage - 1) / cpu::kHugePage * cpu::kHugePage;
  const uintptr_t end = (address + bytes) / cpu::kHugePage * cpu::kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, advice);
}

class Arena {
 public:
  std::mutex mutex;

  static Arena& get() { return singleton<Arena>(); }

  // Null if there is no room.
  void* take(size_t bytes) {
    bytes = (bytes + cpu::kCacheLine - 1) / cpu::kCacheLine * cpu::kCacheLine;
    const std::lock_guard lock(mutex);
    const auto gap = std::ranges::find_if(gaps_, [&](const auto& g) { return g.second >= bytes; });
    if (gap == gaps_.end()) return nullptr;
    const auto [start, size] = *gap;
    if (const size_t reach = start + bytes - first_; reach > allowed_) {
      if (!training) return nullptr;
      allowed_ = reach;
    }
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
    const auto join_next = [&](auto gap) {
      const auto next = std::next(gap);
      if (next == gaps_.end() || gap->first + gap->second != next->first) return;
      gap->second += next->second;
      gaps_.erase(next);
    };
    const auto gap = gaps_.insert(blocks_.extract(static_cast<char*>(start))).position;
    join_next(gap);
    if (gap != gaps_.begin()) join_next(std::prev(gap));
  }

  bool holds(const void* data) const {
    return reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(first_) < bytes_;
  }

  void trim() {
    const std::lock_guard lock(mutex);
    for (const auto& [start, size] : gaps_) advise(start, size, MADV_DONTNEED);
    allowed_ = kUsualBytes;
  }

 private:
  friend Arena& singleton<Arena>();

  Arena() {
    // Under a limit on address space, even pages that are never used count.
    rlimit limit;
    const bool limited = getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY;
    const size_t bytes = limited ? kUsualBytes : kTrainingBytes;
    size_t space = bytes + cpu::kHugePage;
    void* range = mmap(nullptr, space, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (range == MAP_FAILED || !std::align(cpu::kHugePage, bytes, range, space)) return;
    advise(range, bytes, MADV_HUGEPAGE);
    gaps_.emplace(first_ = static_cast<char*>(range), bytes_ = bytes);
  }

  char* first_ = nullptr;
  size_t bytes_ = 0;
  size_t allowed_ = kUsualBytes;
  std::map<char*, size_t> gaps_;    // sizes, by address
  std::map<char*, size_t> blocks_;  // likewise
};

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
    return stock->allocate(bytes);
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
    return block ? std::move(block) : c10::GetCPUAllocator()->allocate(bytes);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

at::Tensor empty_result(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  static auto* allocator = new ResultAllocator;
  at::Tensor result = at::detail::empty_strided_generic(
      sizes, strides, allocator, c10::DispatchKeySet(c10::DispatchKey::CPU), dtype);
  if (witness()) witness()->saw_result(result);
  return result;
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

}  // namespace intel_ext::ops
