// One planned call of a program: each node repeats its steps, or is bound anew.

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/InferenceMode.h>

#include <chrono>

#include "cpu/runtime.h"
#include "ops/as_written.h"
#include "ops/host.h"
#include "ops/route.h"
#include "overrides/overrides.h"
#include "program/frame.h"

namespace intel_ext::program {
namespace {

// A node with larger results than this spends no time on anything but its kernels.
constexpr int64_t kLargestPlace = 16 << 20;
// A call that fails midway is made twice, so a program that keeps failing is seldom tried.
constexpr int kMostFailuresInARow = 3;
constexpr int kCallsToSitOut = 64;  // at first
// Torch gives an op with fewer elements no threads.
constexpr int64_t kMostSerialElements = at::internal::GRAIN_SIZE;
// Larger results that follow from numbers alone are not kept between calls.
constexpr int64_t kMostSettledElements = 16 << 10;

using Clock = std::chrono::steady_clock;
// Python must wait for the GIL to serve them, which may take 5 ms if another thread is busy.
constexpr auto kBetweenSignals = std::chrono::milliseconds(50);

Circumstances circumstances() {
  const bool autocast = at::autocast::is_autocast_enabled(at::kCPU);
  return {reinterpret_cast<int64_t>(&ops::kernels()),
          ops::route_changes().load(),
          autocast ? static_cast<int64_t>(at::autocast::get_autocast_dtype(at::kCPU)) : -1,
          ops::autocast_is_turned_off(at::kCPU),
          overrides::is_live(overrides::kStockOps),
          c10::InferenceMode::is_enabled(),
          at::get_num_threads(),
          static_cast<int64_t>(c10::get_default_dtype_as_scalartype()),
          at::globalContext().userEnabledMkldnn(),
          at::globalContext().userEnabledFlashSDP()};
}

int64_t count_elements(const IValue& value) {
  int64_t count = value.isTensor() ? value.toTensor().numel() : 0;
  if (value.isTensorList()) {
    for (const IValue& item : value.toListRef()) count += count_elements(item);
  }
  return count;
}

}  // namespace

class Program::Call {
 public:
  Call(Program& program, Frame& frame, c10::ArrayRef<IValue> inputs, bool is_observed)
      : program_(program),
        graph_(program.graph_),
        frame_(frame),
        inputs_(inputs),
        is_observed_(is_observed),
        overrides_are_live_(overrides::is_live(overrides::kStockOps)) {
    ++frame.calls;
    if (const auto now = circumstances(); std::exchange(frame.bound_under, now) != now)
      frame.unbind();
  }

  bool takes_inputs() {
    constexpr size_t kAhead = 6;
    const auto tensor = [&](size_t i) {
      const bool is_one = i < inputs_.size() && inputs_[i].isTensor();
      return is_one ? inputs_[i].toTensor().unsafeGetTensorImpl() : nullptr;
    };
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (const c10::TensorImpl* t = tensor(i + 2 * kAhead)) {
        cpu::prefetch_object(t);
        cpu::prefetch_object(&frame_.stamps[graph_.inputs[i + 2 * kAhead]]);
      }
      if (const c10::TensorImpl* t = tensor(i + kAhead); t && t->has_storage())
        cpu::prefetch_object(t->unsafe_storage().unsafeGetStorageImpl());
      if (!stamp(graph_.inputs[i])) return false;
    }
    return std::ranges::all_of(program_.constants_, [&](Register r) { return stamp(r); });
  }

  std::optional<Stack> run(c10::function_ref<void()> serve_signals) {
    const uint64_t shared = shared_kernels();
    const auto goes_on = [&] { return place_ < graph_.nodes.size() && !has_failed_; };
    while (goes_on()) {
      if ((frame_.had_helpers || shared_kernels() != shared) && needs_no_stock_threads()) {
        with_team([&] {
          do step();
          while (goes_on() && !are_signals_due_ && needs_no_stock_threads());
        });
      } else {
        step();
      }
      if (std::exchange(are_signals_due_, false)) {
        serve_signals();
        served_ = Clock::now();
      }
    }
    frame_.had_helpers = shared_kernels() != shared;
    if (has_failed_) {
      counts().failed.fetch_add(1, std::memory_order_relaxed);
      const int excess =
          place_ < program_.cheap_nodes_ ? 0 : ++program_.failures_in_a_row_ - kMostFailuresInARow;
      if (excess > 0) program_.calls_to_sit_out_ = kCallsToSitOut << std::min(excess - 1, 6);
      return {};
    }
    program_.failures_in_a_row_.store(0, std::memory_order_relaxed);
    frame_.stack.clear();
    Stack outputs;
    outputs.reserve(graph_.outputs.size());
    for (const Register r : graph_.outputs) outputs.push_back(value_of(r));
    for (const Register r : graph_.outputs) release(r);
    counts().calls.fetch_add(1, std::memory_order_relaxed);
    counts().bound.fetch_add(bound_, std::memory_order_relaxed);
    counts().repeated.fetch_add(repeated_, std::memory_order_relaxed);
    return outputs;
  }

 private:
  enum class Outcome { done, left_to_originals, given_up };

  void step() {
    const size_t i = place_;
    Outcome outcome = Outcome::given_up;
    try {
      if (is_observed_ && shows_labels() && graph_.nodes[i].op.kind <= Kind::view) {
        at::RecordFunction event(at::RecordScope::FUNCTION);
        event.before(labels_of(i));
        outcome = bind(i);
      } else {
        outcome = repeat(i) ? Outcome::done : bind(i);
      }
    } catch (const std::exception&) {  // the host will meet it again
    }
    if ((has_failed_ = outcome == Outcome::given_up)) return;
    place_ += 1 + (outcome == Outcome::done ? graph_.nodes[i].replaces : 0);
    for (size_t passed = i; passed < place_; ++passed) {
      for (const Register r : program_.lifetimes_.ended[passed]) release(r);
    }
    if (graph_.nodes[i].op.kind < Kind::view)
      are_signals_due_ = Clock::now() - served_ > kBetweenSignals;
  }

  std::string labels_of(size_t i) const {
    std::string text = graph_.nodes[i].op.kind == Kind::view ? "@view" : "@";
    for (const Node& node : std::span(&graph_.nodes[i], 1 + graph_.nodes[i].replaces)) {
      if (node.label >= 0) text += " " + std::to_string(node.label);
    }
    return text;
  }

  bool is_small(const Registers& registers) const {
    int64_t elements = 0;
    for (const Register r : registers) elements += count_elements(value_of(r));
    return elements <= kMostSerialElements;
  }

  // Of the next node, going by its last call.
  bool needs_no_stock_threads() const {
    const Node& node = graph_.nodes[place_];
    const Frame::Binding& binding = frame_.bindings[place_];
    return node.op.kind > Kind::view || binding.had_no_stock_work ||
           (binding.had_small_results && is_small(node.operands));
  }

  const IValue& value_of(Register r) const {
    if (const int32_t input = program_.input_of_[r]; input >= 0) return inputs_[input];
    return graph_.literals[r] ? *graph_.literals[r] : frame_.slots[r].value;
  }

  bool stamp(Register r) {
    const Stamp::Change change = frame_.stamps[r].update(value_of(r));
    if (change != Stamp::Change::none) frame_.changed_in[r] = frame_.calls;
    return change != Stamp::Change::unfit;
  }

  void release(Register r) {
    if (!frame_.slots[r].lasts) frame_.slots[r].value = IValue();
  }

  bool lies_in_workspace(const IValue& value) const {
    if (value.isList()) {
      return std::ranges::all_of(value.toListRef(),
                                 [&](const IValue& item) { return lies_in_workspace(item); });
    }
    if (!value.isTensor()) return true;
    const auto offset = reinterpret_cast<uintptr_t>(value.toTensor().storage().data()) -
                        reinterpret_cast<uintptr_t>(frame_.workspace);
    return frame_.plan && offset < static_cast<uintptr_t>(frame_.plan->total);
  }

  // Whether a stock op's results will be the same for as long as its operands' stamps are.
  bool settles(size_t i) const {
    const Node& node = graph_.nodes[i];
    const auto is_settled = [&](Register r) {
      return !holds_tensor(value_of(r)) || frame_.slots[r].is_settled ||
             (graph_.literals[r] && is_traced_number(*graph_.literals[r]));
    };
    int64_t elements = 0;
    for (const IValue& result : frame_.stack) elements += count_elements(result);
    return node.op.kind != Kind::write && !program_.lifetimes_.is_written[i] &&
           elements <= kMostSettledElements && std::ranges::all_of(node.operands, is_settled);
  }

  bool repeat(size_t i) {
    const Frame::Binding& binding = frame_.bindings[i];
    if (binding.made_in == 0) return false;
    for (const Register r : program_.varying_[i]) {
      if (frame_.changed_in[r] > binding.made_in) return false;
    }
    if (binding.steps.calls.empty()) return true;
    ++repeated_;
    return binding.steps.repeat();
  }

  Stack& operands_of(const Node& node) {
    frame_.stack.clear();
    for (const Register r : node.operands) frame_.stack.push_back(value_of(r));
    return frame_.stack;
  }

  // Nothing if the row declines, and otherwise whether its steps may be repeated.
  std::optional<bool> emit(size_t i, bool escapes) {
    const Node& node = graph_.nodes[i];
    if (!node.op.emit || (node.op.is_override && !overrides_are_live_)) return {};
    const MemoryPlan* plan = frame_.plan.get();
    const int64_t room = plan ? plan->bytes[i] : 0;
    ops::Emitter emitter(&frame_.bindings[i].steps,
                         {room ? frame_.workspace + plan->offsets[i] : nullptr, size_t(room)},
                         program_.in_script_);
    Stack& stack = operands_of(node);
    std::atomic<bool>& declines = program_.declines_[i];
    {
      std::optional<at::RecordFunction> event;
      if (is_observed_ && node.op.kind != Kind::size && !declines.load(std::memory_order_relaxed)) {
        event.emplace(at::RecordScope::FUNCTION);
        if (event->isActive())
          event->before(node.op.name.substr(0, node.op.name.find('.')), &stack);
      }
      const at::AutoDispatchBelowADInplaceOrView results_are_no_views;
      const bool is_taken = node.op.emit(emitter, stack);
      declines.store(!is_taken, std::memory_order_relaxed);
      if (!is_taken) return {};
    }
    frame_.bindings[i].had_no_stock_work = emitter.has_only_steps();
    const int64_t wanted = emitter.wanted_bytes();
    bound_ += wanted > 0;
    if (wanted > room && wanted <= kLargestPlace && !escapes) {
      frame_.wanted[i] = wanted;
      frame_.has_outgrown_plan = true;
    }
    return emitter.can_repeat();
  }

  Outcome bind(size_t i) {
    const Node& node = graph_.nodes[i];
    Frame::Binding& binding = frame_.bindings[i];
    binding.made_in = 0;
    binding.steps.calls.clear();
    binding.steps.weights.clear();
    const bool escapes = program_.lifetimes_.last_reader[i] == Lifetimes::kEscapes;

    std::optional<bool> can_repeat = emit(i, escapes);
    bool is_settled = false;
    if (!can_repeat) {
      binding.had_no_stock_work = node.replaces;
      if (node.replaces) return Outcome::left_to_originals;
      if (!node.op.twin) return Outcome::given_up;
      std::optional<at::DisableRecordFunctionGuard> is_no_work;
      if (is_observed_ && node.op.kind == Kind::size) is_no_work.emplace();
      node.op.twin(operands_of(node));
      binding.steps.calls.clear();
      is_settled = !escapes && settles(i);
      can_repeat = is_settled || node.op.kind >= Kind::view;  // a view that lasts is no copy
      binding.had_no_stock_work = node.op.kind == Kind::view && !frame_.stack.empty() &&
                                  frame_.stack[0].isAliasOf(value_of(node.operands[0]));
    }
    TORCH_INTERNAL_ASSERT(frame_.stack.size() == node.results.size());
    for (size_t k = 0; k < node.results.size(); ++k) {
      Frame::Slot& slot = frame_.slots[node.results[k]];
      slot.value = std::move(frame_.stack[k]);
      if (!stamp(node.results[k])) return Outcome::given_up;
      // A caller may change a list that it gets.
      slot.lasts =
          is_settled || (lies_in_workspace(slot.value) && !(escapes && slot.value.isList()));
      slot.is_settled = is_settled;
      if (is_settled && holds_tensor(slot.value)) frame_.changed_in[node.results[k]] = frame_.calls;
      *can_repeat &= slot.lasts;
    }
    binding.had_small_results = is_small(node.results);
    // Their results' registers have just been written to.
    for (int32_t k = 1; k <= node.replaces; ++k) frame_.bindings[i + k].made_in = 0;
    if (*can_repeat) binding.made_in = frame_.calls;
    return Outcome::done;
  }

  Program& program_;
  const Graph& graph_;
  Frame& frame_;
  const c10::ArrayRef<IValue> inputs_;
  const bool is_observed_;
  const bool overrides_are_live_;
  int64_t bound_ = 0, repeated_ = 0;
  size_t place_ = 0;  // of the next node
  bool has_failed_ = false, are_signals_due_ = false;
  Clock::time_point served_ = Clock::now();
};

std::optional<Stack> Program::run_planned(c10::ArrayRef<IValue> inputs,
                                          c10::function_ref<void()> serve_signals) {
  // A profiler is to see each op, and may keep its operands.
  const bool is_observed = at::hasCallbacks();
  c10::DataPtr workspace;
  std::unique_ptr<Frame> frame =
      is_observed ? std::make_unique<Frame>(graph_) : borrow_frame(workspace);
  Call call(*this, *frame, inputs, is_observed);
  std::optional<Stack> outputs;
  // A frame that stops midway still holds results, and is dropped.
  if (call.takes_inputs() && !(outputs = call.run(serve_signals))) return {};
  if (!is_observed) return_frame(std::move(frame));
  return outputs;
}

}  // namespace intel_ext::program
