// Where the overrides are live: inside a call that asked for them, and in the backward pass of the
// autograd nodes that such a call made.

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

#include <atomic>
#include <deque>
#include <mutex>

#include "overrides/overrides.h"
#include "runtime/memory.h"
#include "runtime/singleton.h"

namespace intel_ext::overrides {
namespace {

std::atomic<int> process_families = 0;
// Above the families' bits it has one more than the depth of saved-tensor hooks when they were set.
thread_local int thread_families = -1;
constexpr int kFamilyBits = 8;
thread_local uint64_t first_node = 0;  // since this thread's stock ops were last taken over

// Autograd numbers each thread's nodes in the order in which they are made.
struct Nodes {
  uint64_t thread;
  uint64_t first;
  uint64_t end;
};

// Nodes from before this many calls get stock's kernels.
constexpr size_t kMostCalls = 1024;

struct History {
  std::mutex mutex;
  std::deque<Nodes> calls;  // latest first
};

History& history() { return singleton<History>(); }

void remember(const Nodes& nodes) {
  const std::lock_guard lock(history().mutex);
  auto& calls = history().calls;
  if (!calls.empty() && calls.front().thread == nodes.thread && calls.front().end == nodes.first) {
    calls.front().end = nodes.end;
    return;
  }
  if (calls.size() == kMostCalls) calls.pop_back();
  calls.push_front(nodes);
}

bool is_in_our_backward() {
  const auto node = torch::autograd::get_current_node();
  if (!node) return false;
  const uint64_t thread = node->thread_id(), number = node->sequence_nr();
  const std::lock_guard lock(history().mutex);
  for (const Nodes& call : history().calls) {
    if (call.thread == thread && call.first <= number) return number < call.end;
  }
  return false;
}

int live() { return thread_families < 0 ? process_families.load() : thread_families; }

int hook_depth() { return at::SavedTensorDefaultHooks::get_tls_state().stack.size(); }

PoolUse pool_use() {
  using enum PoolUse;
  if (live() & kStockOps) return c10::GradMode::is_enabled() ? training : inference;
  return is_in_our_backward() ? training : none;
}

}  // namespace

int set_live(int wanted) {
  if (wanted >> kFamilyBits == 0) wanted |= (hook_depth() + 1) << kFamilyBits;
  const int before = live(), earlier = std::exchange(thread_families, wanted);
  if ((before ^ live()) & kStockOps) {
    const uint64_t next = at::sequence_number::peek();
    if (live() & kStockOps) {
      first_node = next;
      pool_stock_results(pool_use);
    } else if (next > first_node && !(process_families & kStockOps)) {
      remember({at::RecordFunction::currentThreadId(), first_node, next});
    }
  }
  return earlier;
}

void set_live_in_process(int families) {
  if (families & kStockOps) pool_stock_results(pool_use);
  process_families = families;
}

bool is_live(Family family) {
  return (live() & family) || (family == kStockOps && is_in_our_backward());
}

// A checkpoint that was opened inside the call is repeated without it.
bool is_live_above_autograd(Family family) {
  return (live() & family) && (thread_families < 0 || !c10::GradMode::is_enabled() ||
                               thread_families >> kFamilyBits == hook_depth() + 1);
}

std::optional<at::ScalarType> live_dtype() {
  if (live() & kInBfloat16) return at::kBFloat16;
  return live() & kInHalf ? std::optional(at::kHalf) : std::nullopt;
}

}  // namespace intel_ext::overrides
