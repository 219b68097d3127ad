// What every step of the pass asks of a graph.

#include <torch/csrc/jit/passes/inliner.h>

#include "jit/rewrites.h"
#include "overrides/overrides.h"

namespace intel_ext::jit {

std::optional<c10::IValue> known_value(Value* value, const Context& context) {
  value = unprofiled(value);
  if (context.self && value == value->owningGraph()->inputs()[0]) return context.self->_ivalue();
  if (value->node()->kind() != c10::prim::GetAttr) return torch::jit::toIValue(value);
  const auto owner = known_value(value->node()->input(), context);
  if (!owner || !owner->isObject()) return {};
  return owner->toObject()->getAttr(value->node()->s(c10::attr::name));
}

std::vector<Node*> outside_autocast_regions(Block* block) {
  std::vector<Node*> nodes;
  int depth = 0;
  for (Node* node : block->nodes()) {
    const bool is_edge = node->kind() == c10::prim::Enter || node->kind() == c10::prim::Exit;
    if (is_edge && node->input(0)->type()->str().ends_with(".autocast")) {
      depth += node->kind() == c10::prim::Enter ? 1 : -1;
    } else if (depth == 0) {
      nodes.push_back(node);
    }
  }
  return nodes;
}

bool has_namesake(Node* node) {
  const c10::FunctionSchema* schema = node->kind().is_aten() ? node->maybeSchema() : nullptr;
  return schema && overrides::has_namesake(schema->operator_name());
}

void inline_calls(const std::shared_ptr<Graph>& graph) {
  // Or the casts of the caller's autocast would go into the graph.
  const c10::impl::ExcludeDispatchKeyGuard plain(c10::autocast_dispatch_keyset);
  torch::jit::Inline(*graph);
}

std::vector<Node*> all_nodes(Block* block) {
  std::vector<Node*> nodes;
  for (Node* node : block->nodes()) {
    nodes.push_back(node);
    for (Block* inner : node->blocks()) std::ranges::copy(all_nodes(inner), back_inserter(nodes));
  }
  return nodes;
}

}  // namespace intel_ext::jit
