#include "program/dispatched.h"

#include <ATen/TensorSubclassLikeUtils.h>

#include "ops/as_written.h"
#include "overrides/overrides.h"
#include "program/match.h"
#include "program/rewrites.h"

namespace intel_ext::program {
namespace {

// `isTensorSubclassLike` takes the meta device for a subclass.
bool is_dense(const IValue& value) {
  if (!value.isTensor()) return true;
  const at::Tensor& t = value.toTensor();
  return ops::is_strided(t) &&
         (t.is_meta() ? !t.key_set().has(c10::DispatchKey::Python) : !at::isTensorSubclassLike(t));
}

// Whether the input of this node is later multiplied by something that is made from its result.
bool feeds_a_gate(const Graph& graph, const Node& node) {
  std::set<Register> made(node.results.begin(), node.results.end());
  for (const Node& later : std::span(&node + 1, graph.nodes.data() + graph.nodes.size())) {
    if (std::ranges::none_of(later.operands, [&](Register r) { return made.contains(r); }))
      continue;
    if (is_named(later, {"aten::mul.Tensor"}) &&
        std::ranges::count(later.operands, node.operands[0]))
      return true;
    made.insert(later.results.begin(), later.results.end());
  }
  return false;
}

}  // namespace

bool is_for_a_device(c10::ArrayRef<IValue> inputs) {
  return std::ranges::any_of(
      inputs, [](const IValue& value) { return value.isTensor() && !value.toTensor().is_cpu(); });
}

Dispatched::Dispatched(Graph graph)
    : graph_(rewritten_for_gradients(std::move(graph))), lifetimes_(graph_) {
  for (const Node& node : graph_.nodes) {
    has_all_twins_ &= node.op.twin || node.op.kind == Kind::size || node.replaces;
    // Our node for a mean counts on a product's gradient to be added to.
    const bool is_lone_mean =
        is_named(node, {"aten::mean", "aten::adaptive_avg_pool2d"}) && !feeds_a_gate(graph_, node);
    rows_.push_back(is_lone_mean ? nullptr : ops::find_row(ops::with_gradient(node.op.name)));
  }
}

std::optional<Stack> Dispatched::run(c10::ArrayRef<IValue> inputs) const {
  if (!has_all_twins_ || !std::ranges::all_of(inputs, is_dense)) return {};
  const bool takes_rows = !is_for_a_device(inputs);
  const bool overrides_are_live = overrides::is_live(overrides::kStockOps);
  Stack values(graph_.literals.size()), stack;
  for (size_t i = 0; i < inputs.size(); ++i) values[graph_.inputs[i]] = inputs[i];
  const auto gather = [&](const Registers& registers) -> Stack& {
    stack.clear();
    for (const Register r : registers)
      stack.push_back(graph_.literals[r] ? *graph_.literals[r] : values[r]);
    return stack;
  };
  try {
    for (size_t i = 0; i < graph_.nodes.size();) {
      const Node& node = graph_.nodes[i];
      ops::Emitter& emit = ops::Emitter::at_once();
      const bool has_row = takes_rows && rows_[i] && (overrides_are_live || !node.op.is_override);
      if (!has_row || !rows_[i](emit, gather(node.operands))) {
        if (node.replaces) {
          for (const Register r : lifetimes_.ended[i++]) values[r] = IValue();
          continue;
        }
        if (node.op.twin) {
          node.op.twin(gather(node.operands));
        } else if (!node.op.emit(emit, gather(node.operands))) {
          return {};
        }
      }
      for (size_t k = 0; k < node.results.size(); ++k)
        values[node.results[k]] = std::move(stack.at(k));
      for (const size_t end = i + 1 + node.replaces; i < end; ++i) {
        for (const Register r : lifetimes_.ended[i]) values[r] = IValue();
      }
    }
  } catch (const c10::Error&) {  // the host will meet it again; what a hook raises goes through
    return {};
  }
  return std::move(gather(graph_.outputs));
}

}  // namespace intel_ext::program
