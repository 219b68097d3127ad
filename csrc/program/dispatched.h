// Runs a graph for a call that needs a gradient, or is on another device: its ops go through the
// dispatcher one by one, on ordinary tensors, and autograd records them. On the CPU a few have
// nodes of our own, in the rows `with_gradient`.
#pragma once

#include "program/lifetimes.h"

namespace intel_ext::program {

// Whether a tensor among them is not on the CPU.
bool is_for_a_device(c10::ArrayRef<IValue> inputs);

class Dispatched {
 public:
  // `graph` has had no rewrites.
  explicit Dispatched(Graph graph);

  // Nothing if it declines. It keeps no state, since checkpointing must see each call repeated
  // exactly.
  std::optional<Stack> run(c10::ArrayRef<IValue> inputs) const;

 private:
  const Graph graph_;
  const Lifetimes lifetimes_;
  std::vector<ops::Emit> rows_;  // of each node
  bool has_all_twins_ = true;
};

}  // namespace intel_ext::program
