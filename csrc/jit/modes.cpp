// A scripted module that is not frozen asks on each call whether it is training.

#include <torch/csrc/jit/passes/constant_propagation.h>

#include <map>

#include "jit/rewrites.h"

namespace intel_ext::jit {
namespace {

bool is_attribute_of_self(Value* value) {
  while (value->node()->kind() == c10::prim::GetAttr) value = value->node()->input();
  return value->node() == value->owningGraph()->param_node() && value->offset() == 0;
}

bool asks_for_mode(Node* node) {
  return node->kind() == c10::prim::GetAttr && node->s(c10::attr::name) == "training" &&
         node->output()->type() == c10::BoolType::get() && is_attribute_of_self(node->input());
}

bool may_change_modes(Node* node) {
  const c10::Symbol kind = node->kind();
  if (kind == c10::prim::SetAttr)
    return node->s(c10::attr::name) == "training" || node->input(1)->type()->is_module();
  return kind == c10::prim::PythonOp || kind == c10::prim::CallMethod ||
         kind == c10::prim::CallFunction || kind == c10::prim::fork;
}

bool is_norm_of_either_mode(Node* node) {
  return aten_name(node) == "batch_norm" && !torch::jit::toIValue(node->namedInput("training"));
}

// Whether any of the modules that `nodes` ask is training, computed at the insertion point.
Value* insert_any_trains(Graph& graph, const std::vector<Node*>& nodes) {
  std::map<std::pair<Value*, std::string>, Value*> attributes;
  Value* any = graph.insertConstant(false);
  const std::function<Value*(Value*)> read = [&](Value* value) {
    Node* node = value->node();
    if (node->kind() != c10::prim::GetAttr) return value;
    Value* owner = read(node->input());
    Value*& found = attributes[{owner, node->s(c10::attr::name)}];
    if (found) return found;
    found = graph.insertGetAttr(owner, node->s(c10::attr::name));
    if (asks_for_mode(node)) any = graph.insert(c10::aten::__or__, {any, found});
    return found;
  };
  for (Node* node : nodes) {
    if (asks_for_mode(node)) read(node->output());
  }
  return any;
}

}  // namespace

void fix_modes(std::shared_ptr<Graph> graph, const std::function<bool(Value*)>& trains) {
  for (Node* node : all_nodes(graph->block())) {
    if (!asks_for_mode(node)) continue;
    const torch::jit::WithInsertPoint here(node);
    node->output()->replaceAllUsesWith(graph->insertConstant(trains(node->output())));
    node->destroy();
  }
  torch::jit::ConstantPropagationImmutableTypes(graph);
}

void split_by_mode(const std::shared_ptr<Graph>& graph) {
  const std::vector<Node*> nodes = all_nodes(graph->block());
  // One that has our layers has been through this.
  if (std::ranges::none_of(nodes, is_norm_of_either_mode) ||
      std::ranges::none_of(nodes, asks_for_mode) || std::ranges::any_of(nodes, may_change_modes) ||
      std::ranges::any_of(nodes, is_fused_layer)) {
    return;
  }
  const std::shared_ptr<Graph> in_any_mode = graph->copy(), in_eval_mode = graph->copy();
  fix_modes(in_eval_mode, [](Value*) { return false; });

  const std::vector<Node*> earlier(graph->nodes().begin(), graph->nodes().end());
  const torch::jit::WithInsertPoint end(graph->block());
  Value* trains = insert_any_trains(*graph, nodes);
  Node* choice = graph->insertNode(graph->create(c10::prim::If, {trains}, 0));
  for (const auto& version : {in_any_mode, in_eval_mode}) {
    Block* branch = choice->addBlock();
    const torch::jit::WithInsertPoint inside(branch);
    for (Value* result : torch::jit::insertGraph(*graph, *version, graph->inputs()))
      branch->registerOutput(result);
  }
  for (size_t i = 0; i < graph->outputs().size(); ++i)
    graph->return_node()->replaceInput(i,
                                       choice->addOutput()->setType(graph->outputs()[i]->type()));
  for (auto node = earlier.rbegin(); node != earlier.rend(); ++node) (*node)->destroy();
}

}  // namespace intel_ext::jit
