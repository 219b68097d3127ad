// How long each node's results are in use, and where they lie in a call's workspace.
#pragma once

#include "program/graph.h"

namespace intel_ext::program {

// Those whose memory the node's results may share.
c10::ArrayRef<Register> shared_operands(const Node& node);

struct Lifetimes {
  static constexpr int32_t kEscapes = INT32_MAX;  // an output may share it

  explicit Lifetimes(const Graph& graph);

  // Of each node: the last node that may read the memory that it asks for, through any view.
  std::vector<int32_t> last_reader;
  // Of each node: whether a later one may write to its results.
  std::vector<bool> is_written;
  // Of each node: the computed registers that nothing reads after it.
  std::vector<Registers> ended;
};

// Each node has one place, for all that it asks for.
struct MemoryPlan {
  // `bytes` are by node, in whole cache lines.
  MemoryPlan(const Lifetimes& lifetimes, std::vector<int64_t> bytes);

  std::vector<int64_t> bytes;
  std::vector<int64_t> offsets;
  int64_t total = 0;
};

}  // namespace intel_ext::program
