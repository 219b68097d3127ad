// The caller posts a kernel's shares to its helpers, does its own, and takes back any that nobody
// has begun. So it waits only for work that is under way, and never for a thread to get a core.

#include "runtime/threads.h"

#include <ATen/Parallel.h>
#include <c10/util/ParallelGuard.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <torch/csrc/stable/c/shim.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <optional>
#include <span>
#include <thread>

#include "cpu/runtime.h"
#include "cpu/simulation.h"
#include "runtime/cores.h"

namespace intel_ext {
namespace {

using Clock = std::chrono::steady_clock;
using Work = void (*)(void*, int);

// Longer than most gaps between two kernels, and a few times what waking a thread takes.
constexpr auto kLongestSpin = std::chrono::microseconds(200);
constexpr auto kBetweenCensuses = std::chrono::seconds(1);

// Returns whether `is_over` came true in time.
template <class Condition>
bool spin_until(const Condition& is_over) {
  if (is_over()) return true;
  for (const auto start = Clock::now(); Clock::now() - start < kLongestSpin;) {
    for (int i = 0; i < 32; ++i) {
      if (is_over()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
  }
  return false;
}

// What passes between the caller and one helper.
class alignas(cpu::kCacheLine) Post {
 public:
  void offer(Work work, void* context) {
    work_ = work;
    context_ = context;
    announce(kOffered);
  }
  bool take_back() { return change(kOffered, kIdle); }
  std::exception_ptr await() {
    // A helper that takes much longer may have lost its core.
    for (int spins = 0; !spin_until([&] { return state_.load() != kRunning; }); ++spins)
      spins < 10 ? std::this_thread::yield() : std::this_thread::sleep_for(kLongestSpin);
    return std::exchange(error_, nullptr);
  }
  void open() { state_.store(kIdle, std::memory_order_relaxed); }
  void close() { announce(kClosed); }

  void serve(int worker) {
    while (state_.load() != kClosed) {
      if (!spin_until([&] { return state_.load() != kIdle; }) && change(kIdle, kAsleep)) {
        while (state_.load() == kAsleep) futex(FUTEX_WAIT_PRIVATE, kAsleep);
      }
      if (!change(kOffered, kRunning)) continue;
      try {
        work_(context_, worker);
      } catch (...) {
        error_ = std::current_exception();
      }
      state_.store(kIdle);
    }
  }

 private:
  enum State : int { kIdle, kAsleep, kOffered, kRunning, kClosed };

  bool change(State from, State to) { return state_.compare_exchange_strong(from, to); }
  void announce(State state) {
    if (state_.exchange(state) == kAsleep) futex(FUTEX_WAKE_PRIVATE, 1);
  }
  void futex(int operation, int value) { syscall(SYS_futex, &state_, operation, value, nullptr); }

  std::atomic<State> state_ = kIdle;
  Work work_ = nullptr;
  void* context_ = nullptr;
  std::exception_ptr error_;
};

struct Team {
  int threads;            // torch's setting
  std::span<Post> posts;  // for workers 1 and up
};

struct Caller {
  Team* team = nullptr;  // while it is in one, and between kernels
  uint64_t shared_kernels = 0;
  std::vector<Post> posts;
  int cores = INT_MAX;
  int counted_threads = 0;
  Clock::time_point counted_at;
};
thread_local Caller caller;

void run_workers(int workers, Work work, void* context) {
  if (!caller.team) {
    if (!at::in_parallel_region() && at::get_num_threads() > 1)
      return with_team([&] { run_workers(workers, work, context); });
    for (int worker = 0; worker < workers; ++worker) work(context, worker);
    return;
  }
  Team* const team = std::exchange(caller.team, nullptr);
  ++caller.shared_kernels;
  const int helpers = std::min<int>(workers - 1, team->posts.size());
  for (int i = 0; i < helpers; ++i) team->posts[i].offer(work, context);
  std::exception_ptr error;
  for (int worker = 0; worker < workers; ++worker) {
    if (worker > 0 && worker <= helpers && !team->posts[worker - 1].take_back()) continue;
    try {
      work(context, worker);
    } catch (...) {
      error = std::current_exception();
    }
  }
  for (int i = 0; i < helpers; ++i) {
    if (std::exception_ptr theirs = team->posts[i].await()) error = std::move(theirs);
  }
  caller.team = team;
  if (error) std::rethrow_exception(error);
}

// Calls `share(index)` on each thread that torch grants, with 0 on this one.
void on_each_thread(int count, c10::function_ref<void(int)> share) {
#if defined(_OPENMP) && !defined(__clang__)
  at::parallel_for(0, count, 1, [&](int64_t, int64_t) { share(at::get_thread_num()); });
#else
  // at::parallel_for is a region in a header. It runs serially without -fopenmp, and with it Clang
  // starts a second pool beside torch's. This is libtorch's own copy, at about 0.2 us more a
  // region.
  const auto call = [](int64_t, int64_t, void* erased) {
    (*static_cast<decltype(share)*>(erased))(at::get_thread_num());
  };
  TORCH_CHECK(torch_parallel_for(0, count, 1, call, &share) == AOTI_TORCH_SUCCESS,
              "intel_ext: torch could not run its threads");
#endif
}

}  // namespace

void with_team(c10::function_ref<void()> body) {
  const int count = at::in_parallel_region() ? 1 : at::get_num_threads();
  if (count == 1 || caller.team) return body();
  std::optional<CoreCensus> census;
  if (count != caller.counted_threads || Clock::now() - caller.counted_at > kBetweenCensuses)
    census.emplace();

  const size_t helpers = std::min(count, caller.cores) - 1;
  if (caller.posts.size() != helpers) caller.posts = std::vector<Post>(helpers);
  for (Post& post : caller.posts) post.open();
  Team team = {count, caller.posts};
  std::exception_ptr error;
  on_each_thread(count, [&](int index) {
    if (census) census->add_this_thread();
    if (index > std::ssize(team.posts)) return;
    if (index > 0) return team.posts[index - 1].serve(index);
    const c10::ParallelGuard may_copy_on_write(false);
    caller.team = &team;
    try {
      body();
    } catch (...) {
      error = std::current_exception();
    }
    caller.team = nullptr;
    for (Post& post : team.posts) post.close();
  });
  if (census) {
    caller.cores = std::max(1, census->count());
    caller.counted_threads = count;
    caller.counted_at = Clock::now();
  }
  if (error) std::rethrow_exception(error);
}

void share_bytes(int64_t bytes, c10::function_ref<void(int64_t, int64_t)> move) {
  constexpr int64_t kPiece = 32 << 10;
  const auto work = [&](cpu::Tasks& tasks) {
    for (int64_t task; (task = tasks.next()) >= 0;)
      move(task * kPiece, std::min(bytes, (task + 1) * kPiece));
  };
  cpu::run_tasks(
      threads(), cpu::workers_for(threads(), bytes / 4.0), (bytes + kPiece - 1) / kPiece,
      [](const void* erased, cpu::Tasks& tasks) { (*static_cast<decltype(work)*>(erased))(tasks); },
      &work);
}

uint64_t shared_kernels() { return caller.shared_kernels; }

std::pair<double, double> simulate_cores(int cores) {
  TORCH_CHECK_VALUE(cores >= 0 && cores <= CPU_SETSIZE, "cannot simulate ", cores, " cores");
  const cpu::Simulation last = std::exchange(cpu::simulation(), {cores});
  return {last.shared_seconds, last.longest_seconds};
}

cpu::Threads threads() {
  if (const int cores = cpu::simulation().cores) return {cores, run_workers};
  if (caller.team) return {caller.team->threads, run_workers};
  return {at::in_parallel_region() ? 1 : at::get_num_threads(), run_workers};
}

}  // namespace intel_ext
