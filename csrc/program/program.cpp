#include "program/program.h"

#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/forward_grad.h>

#include "cpu/runtime.h"
#include "program/frame.h"

namespace intel_ext::program {
namespace {

// A smaller workspace stays with its frame. Others are the pool's between calls, so that programs
// that run in turn share theirs.
constexpr int64_t kLargestKeptWorkspace = 64 << 10;
constexpr size_t kMostIdleFrames = 8;

// A later input that is not on the CPU makes the call decline.
constexpr size_t kInputsAskedForDevice = 4;

bool needs_gradient(const IValue& value) {
  if (value.isTensor()) return value.toTensor().requires_grad();
  return value.isList() && std::ranges::any_of(value.toListRef(), needs_gradient);
}

// Whether nothing on this thread needs to see ops one by one. A trace, a mode and a transform each
// add a dispatch key.
bool may_run() {
  const c10::DispatchKeySet keys = c10::impl::tls_local_dispatch_key_set().included_;
  return (keys | c10::default_included_set) == c10::default_included_set &&
         !torch::autograd::ForwardADLevel::try_get_by_idx(0);
}

}  // namespace

Counts& counts() {
  static Counts all;
  return all;
}

bool& shows_labels() {
  thread_local bool shows = false;
  return shows;
}

Program::Program(Graph graph, bool in_script, std::unique_ptr<Program> shortcut,
                 std::unique_ptr<Dispatched> dispatched)
    : graph_(std::move(graph)),
      in_script_(in_script),
      shortcut_(std::move(shortcut)),
      dispatched_(std::move(dispatched)),
      lifetimes_(graph_),
      input_of_(graph_.literals.size(), -1),
      declines_(graph_.nodes.size()) {
  for (size_t i = 0; i < graph_.inputs.size(); ++i) input_of_[graph_.inputs[i]] = i;
  const auto varies = [&](Register r) {
    return !graph_.literals[r] || holds_tensor(*graph_.literals[r]);
  };
  for (Register r = 0; r < std::ssize(graph_.literals); ++r) {
    if (graph_.literals[r] && varies(r)) constants_.push_back(r);
  }
  const auto is_layer = [](const Node& node) {
    return node.op.kind == Kind::compute && node.op.name.starts_with("intel_ext::");
  };
  cheap_nodes_ = std::min<size_t>(
      std::ranges::find_if(graph_.nodes, is_layer) - graph_.nodes.begin(), graph_.nodes.size() / 2);
  for (const Node& node : graph_.nodes)
    std::ranges::copy_if(node.operands, std::back_inserter(varying_.emplace_back()), varies);
}

Program::~Program() = default;

// Steps hold addresses, so the frame to have is one that last had this very workspace.
std::unique_ptr<Program::Frame> Program::borrow_frame(c10::DataPtr& workspace) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return std::make_unique<Frame>(graph_);
  const int64_t bytes = plan_ ? plan_->total : 0;
  const bool is_kept = bytes <= kLargestKeptWorkspace || cpu::kSanitized;
  if (!is_kept) workspace = result_allocator().allocate(bytes);

  const auto fits = [&](const auto& frame) {
    return frame->plan == plan_ && (is_kept || frame->workspace == workspace.get());
  };
  auto found = std::ranges::find_if(idle_frames_, fits);
  const bool is_bound = found != idle_frames_.end();
  if (!is_bound) {
    found = std::ranges::find_if(idle_frames_, [&](const auto& f) { return f->plan != plan_; });
    if (found == idle_frames_.end() && idle_frames_.size() == kMostIdleFrames)
      found = idle_frames_.begin();
  }
  std::unique_ptr<Frame> frame;
  if (found == idle_frames_.end()) {
    frame = std::make_unique<Frame>(graph_);
  } else {
    frame = std::move(*found);
    idle_frames_.erase(found);
  }
  if (is_bound) return frame;
  frame->unbind();
  frame->plan = plan_;
  frame->kept_workspace = is_kept && bytes ? result_allocator().allocate(bytes) : c10::DataPtr();
  frame->workspace = static_cast<char*>(is_kept ? frame->kept_workspace.get() : workspace.get());
  return frame;
}

// A place that is outgrown gets a quarter more than is wanted, so that plans stay few as a sequence
// grows.
void Program::return_frame(std::unique_ptr<Frame> frame) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return;
  if (std::exchange(frame->has_outgrown_plan, false)) {
    std::vector<int64_t> bytes = plan_ ? plan_->bytes : frame->wanted;
    for (size_t i = 0; i < bytes.size(); ++i) {
      const int64_t wanted = frame->wanted[i];
      const int64_t headroom = bytes[i] ? wanted / 4 / cpu::kCacheLine * cpu::kCacheLine : 0;
      if (wanted > bytes[i]) bytes[i] = wanted + headroom;
    }
    if (!plan_ || bytes != plan_->bytes)
      plan_ = std::make_shared<MemoryPlan>(lifetimes_, std::move(bytes));
  }
  if (idle_frames_.size() == kMostIdleFrames) idle_frames_.erase(idle_frames_.begin());
  idle_frames_.push_back(std::move(frame));
}

std::optional<Stack> Program::run(c10::ArrayRef<IValue> inputs,
                                  c10::function_ref<void()> serve_signals) {
  TORCH_CHECK(inputs.size() == graph_.inputs.size(), "intel_ext: expected ", graph_.inputs.size(),
              " inputs for a program, but got ", inputs.size());
  if (!may_run()) return {};
  if (is_for_a_device(inputs.slice(0, std::min<size_t>(inputs.size(), kInputsAskedForDevice))) ||
      (c10::GradMode::is_enabled() && (std::ranges::any_of(inputs, needs_gradient) ||
                                       std::ranges::any_of(constants_, [&](Register r) {
                                         return needs_gradient(*graph_.literals[r]);
                                       })))) {
    std::optional<Stack> outputs = dispatched_ ? dispatched_->run(inputs) : std::nullopt;
    counts().dispatched.fetch_add(outputs.has_value(), std::memory_order_relaxed);
    return outputs;
  }
  if (auto outputs = shortcut_ ? shortcut_->run(inputs, serve_signals) : std::nullopt)
    return outputs;
  if (calls_to_sit_out_.load(std::memory_order_relaxed) > 0) {
    --calls_to_sit_out_;
    return {};
  }
  return run_planned(inputs, serve_signals);
}

}  // namespace intel_ext::program
