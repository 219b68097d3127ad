#include "program/lifetimes.h"

#include <numeric>

namespace intel_ext::program {

c10::ArrayRef<Register> shared_operands(const Node& node) {
  const c10::ArrayRef<Register> all = node.operands;
  switch (node.op.kind) {
    case Kind::alias:
    case Kind::regroup: return all;
    case Kind::write:
    case Kind::view: return all.slice(0, 1);
    default: return {};
  }
}

// Backwards, so that each node has heard from all that read its results before it tells its own.
Lifetimes::Lifetimes(const Graph& graph)
    : last_reader(graph.nodes.size()), is_written(graph.nodes.size()), ended(graph.nodes.size()) {
  std::vector<bool> written(graph.literals.size());
  std::vector<int32_t> memory_end(graph.literals.size(), -1), register_end = memory_end;
  for (const Register output : graph.outputs) memory_end[output] = register_end[output] = kEscapes;
  for (int32_t i = graph.nodes.size(); i-- > 0;) {
    const Node& node = graph.nodes[i];
    int32_t& end = last_reader[i] = i;
    for (const Register r : node.results) {
      end = std::max(end, memory_end[r]);
      is_written[i] = is_written[i] || written[r];
      register_end[r] = std::max(register_end[r], i);
    }
    for (const Register r : node.operands) {
      memory_end[r] = std::max(memory_end[r], i);
      register_end[r] = std::max(register_end[r], i);
    }
    for (const Register r : shared_operands(node)) {
      memory_end[r] = std::max(memory_end[r], end);
      written[r] = written[r] || is_written[i] || node.op.kind == Kind::write;
    }
  }
  for (const Node& node : graph.nodes) {
    for (const Register r : node.results) {
      if (register_end[r] != kEscapes) ended[register_end[r]].push_back(r);
    }
  }
}

// The largest first, each at the lowest offset that is free while it lives.
MemoryPlan::MemoryPlan(const Lifetimes& lifetimes, std::vector<int64_t> wanted)
    : bytes(std::move(wanted)), offsets(bytes.size()) {
  std::vector<int32_t> order(bytes.size()), placed;  // the latter by offset
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int32_t node) { return bytes[node]; });
  for (const int32_t node : order) {
    if (bytes[node] == 0) break;
    int64_t& offset = offsets[node];
    for (const int32_t other : placed) {
      if (lifetimes.last_reader[other] < node || other > lifetimes.last_reader[node]) continue;
      if (offset + bytes[node] <= offsets[other]) break;
      offset = std::max(offset, offsets[other] + bytes[other]);
    }
    placed.insert(std::ranges::upper_bound(placed, offset, {}, [&](auto n) { return offsets[n]; }),
                  node);
    total = std::max(total, offset + bytes[node]);
  }
}

}  // namespace intel_ext::program
