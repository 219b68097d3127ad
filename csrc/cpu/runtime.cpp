#include "cpu/runtime.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <new>
#include <span>
#include <vector>

#include "cpu/simulation.h"

#if defined(INTEL_EXT_SANITIZE)
#include <sanitizer/asan_interface.h>
#endif

namespace intel_ext::cpu {
namespace {

struct Scratch {
  std::unique_ptr<char, decltype(&std::free)> memory{nullptr, &std::free};
  int64_t bytes = 0;
};
thread_local Scratch thread_scratch;

// Ordinary layers need a few L2 caches' worth. More than this is freed when its kernel ends.
constexpr int64_t kScratchKept = 16 << 20;

void trim(Scratch& s) {
  if (s.bytes > kScratchKept) s = {};
}

// Waking a thread and joining it costs about 1.5 us, or 5,000 cycles.
constexpr double kCyclesPerWorker = 10'000;

}  // namespace

#if defined(INTEL_EXT_SANITIZE)
void poison(const char* begin, const char* end) { ASAN_POISON_MEMORY_REGION(begin, end - begin); }
#endif

int64_t l2_bytes() {
  static const int64_t bytes = [] {
    int64_t reported = 0;
#if defined(_SC_LEVEL2_CACHE_SIZE)
    reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return reported > 0 ? std::clamp<int64_t>(reported, 256 << 10, 2 << 20) : int64_t{512 << 10};
  }();
  return bytes;
}

char* scratch(int64_t bytes) {
  Scratch& s = thread_scratch;
  if constexpr (kSanitized) {
    void* exact = nullptr;
    if (posix_memalign(&exact, kCacheLine, bytes) != 0) throw std::bad_alloc();
    s.memory.reset(static_cast<char*>(exact));
  } else if (bytes > s.bytes) {
    s = {};
    // Scattered small pages fall unevenly on L2's sets, and a block that should fit does not.
    const int64_t unit = bytes > l2_bytes() / 8 ? kHugePage : kCacheLine;
    bytes = (bytes + unit - 1) / unit * unit;
    s.memory.reset(static_cast<char*>(std::aligned_alloc(unit, bytes)));
    if (!s.memory) throw std::bad_alloc();
    if (unit == kHugePage) madvise(s.memory.get(), bytes, MADV_HUGEPAGE);
    s.bytes = bytes;
  }
  return s.memory.get();
}

int workers_for(const Threads& threads, double cycles) {
  return static_cast<int>(std::clamp<double>(cycles / kCyclesPerWorker, 1, threads.count));
}

struct alignas(kCacheLine) Tasks::Share {
  std::atomic<int64_t> next;
  int64_t end;
};

Tasks::Tasks(Share* shares, int workers, int worker)
    : shares_(shares), workers_(workers), worker_(worker) {}

int64_t Tasks::next() {
  for (; visited_ < workers_; ++visited_) {
    Share& share = shares_[(worker_ + visited_) % workers_];
    if (share.next.load(std::memory_order_relaxed) >= share.end) continue;
    const int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
    if (task < share.end) return task;
  }
  return -1;
}

Simulation& simulation() {
  thread_local Simulation own;
  return own;
}

static void simulate(std::span<Tasks::Share> shares, void (*work)(const void*, Tasks&),
                     const void* context) {
  using Clock = std::chrono::steady_clock;
  double longest = 0;
  for (Tasks::Share& share : shares) {
    Tasks tasks(&share, 1, 0);
    const auto start = Clock::now();
    work(context, tasks);
    const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
    simulation().shared_seconds += seconds;
    longest = std::max(longest, seconds);
  }
  simulation().longest_seconds += longest;
}

void run_tasks(const Threads& threads, int workers, int64_t count,
               void (*work)(const void*, Tasks&), const void* context) {
  if (count <= 0) return;
  workers = static_cast<int>(std::min<int64_t>(workers, count));
  std::array<Tasks::Share, 8> few;
  std::vector<Tasks::Share> many(workers > std::ssize(few) ? workers : 0);
  const std::span<Tasks::Share> shares(many.empty() ? few.data() : many.data(), workers);
  for (int i = 0; i < workers; ++i) {
    shares[i].next.store(count * i / workers, std::memory_order_relaxed);
    shares[i].end = count * (i + 1) / workers;
  }
  const Scratch* const callers = &thread_scratch;  // which all workers may be using
  auto job = [&](int worker) {
    const auto is_taken = [](const Tasks::Share& s) {
      return s.next.load(std::memory_order_relaxed) >= s.end;
    };
    if (is_taken(shares[worker]) && std::ranges::all_of(shares, is_taken)) return;
    Tasks tasks(shares.data(), workers, worker);
    work(context, tasks);
    if (&thread_scratch != callers) trim(thread_scratch);
  };
  if (workers == 1) {
    job(0);
  } else if (simulation().cores) {
    simulate(shares, work, context);
  } else {
    threads.run(
        workers, [](void* erased, int worker) { (*static_cast<decltype(job)*>(erased))(worker); },
        &job);
  }
  trim(thread_scratch);
}

}  // namespace intel_ext::cpu
