// What one call at a time works with, and leaves for the next.
#pragma once

#include "program/program.h"
#include "program/stamp.h"

namespace intel_ext::program {

// What ops' choices depend on besides their operands.
using Circumstances = std::array<int64_t, 10>;

struct Program::Frame {
  struct Binding {
    ops::Steps steps;
    uint64_t made_in = 0;  // the call, or 0 if the node must be bound again
    bool had_no_stock_work = false, had_small_results = false;
  };
  struct Slot {
    IValue value;
    bool lasts = false;       // it stays between calls: it lies in the workspace, or is settled
    bool is_settled = false;  // its elements follow from numbers alone, as a range's do
  };

  explicit Frame(const Graph& graph)
      : bindings(graph.nodes.size()),
        wanted(graph.nodes.size()),
        slots(graph.literals.size()),
        stamps(graph.literals.size()),
        changed_in(graph.literals.size()) {}

  void unbind() {
    for (Binding& binding : bindings) binding.made_in = 0;
  }

  std::shared_ptr<const MemoryPlan> plan;
  char* workspace = nullptr;
  c10::DataPtr kept_workspace;
  Circumstances bound_under = {};
  uint64_t calls = 0;
  bool has_outgrown_plan = false;
  bool had_helpers = false;       // in the last call
  std::vector<Binding> bindings;  // by node, as is the next
  std::vector<int64_t> wanted;
  std::vector<Slot> slots;  // by register, as are the rest
  std::vector<Stamp> stamps;
  std::vector<uint64_t> changed_in;
  Stack stack;
};

}  // namespace intel_ext::program
