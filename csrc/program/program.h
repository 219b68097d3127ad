// Runs a graph without Python, the dispatcher, checks or allocations, for inputs of any shape.
//
// A node is *bound* by running its op with an emitter, which gives its results their place in the
// workspace and keeps its steps. While its operands' stamps stay the same, later calls only repeat
// those steps. So a new shape binds anew just the nodes that it reaches.
//
// A program changes nothing outside itself, and so may decline at any point: for a tensor that is
// not plain, a failed check or an error. Its host, Python or TorchScript, then makes the same
// calls one by one, and any error comes from there, with the user's line.
#pragma once

#include <mutex>

#include "program/dispatched.h"
#include "program/lifetimes.h"
#include "program/stamp.h"
#include "runtime/memory.h"

namespace intel_ext::program {

// Over the whole process, for tests.
struct Counts {
  std::atomic<int64_t> calls;       // that were not declined
  std::atomic<int64_t> failed;      // calls that were left to the host midway
  std::atomic<int64_t> bound;       // nodes on our kernels
  std::atomic<int64_t> repeated;    // likewise
  std::atomic<int64_t> dispatched;  // for a gradient or a device; not among `calls`
};
INTEL_EXT_API Counts& counts();

// If set, a profile of this thread has an event around each node that does work: "@" or "@view",
// and then the labels of the nodes that it stands for.
INTEL_EXT_API bool& shows_labels();

class INTEL_EXT_API Program {
 public:
  // `shortcut` has the same inputs and outputs, and is tried first. `dispatched` takes the calls
  // that need a gradient, or are on another device.
  Program(Graph graph, bool in_script, std::unique_ptr<Program> shortcut = nullptr,
          std::unique_ptr<Dispatched> dispatched = nullptr);
  ~Program();

  // Nothing if it declines. Safe from several threads. `serve_signals` is called between nodes, now
  // and then, and may throw.
  std::optional<Stack> run(
      c10::ArrayRef<IValue> inputs, c10::function_ref<void()> serve_signals = [] {});

 private:
  struct Frame;
  class Call;

  std::optional<Stack> run_planned(c10::ArrayRef<IValue> inputs,
                                   c10::function_ref<void()> serve_signals);
  std::unique_ptr<Frame> borrow_frame(c10::DataPtr& workspace);
  void return_frame(std::unique_ptr<Frame> frame);

  const Graph graph_;
  const bool in_script_;
  const std::unique_ptr<Program> shortcut_;
  const std::unique_ptr<Dispatched> dispatched_;
  const Lifetimes lifetimes_;
  size_t cheap_nodes_ = 0;          // a failure among the first so many wastes little
  Registers constants_;             // the literals that hold tensors
  std::vector<int32_t> input_of_;   // of each register, or -1
  std::vector<Registers> varying_;  // of each node: its operands but the other literals
  // Of each node: whether its row declined last time, so that a profile omits it.
  std::vector<std::atomic<bool>> declines_;
  std::atomic<int> failures_in_a_row_ = 0, calls_to_sit_out_ = 0;
  PoolLease lease_;

  // Never waited for, since a fork may have left it locked.
  std::mutex mutex_;
  std::shared_ptr<const MemoryPlan> plan_;
  std::vector<std::unique_ptr<Frame>> idle_frames_;  // the latest last
};

}  // namespace intel_ext::program
