// intel_ext::explain: reads a fused graph, and says why the stock ops in it are left.

#include <map>
#include <ostream>
#include <unordered_set>

#include "jit/rewrites.h"
#include "ops/activations.h"

namespace intel_ext {
namespace jit {
namespace {

// Of the module that holds a weight. Freezing leaves it in the constant's name, and saving drops
// it.
std::string path_of(Value* weight) {
  if (weight->node()->kind() == c10::prim::Constant) {
    const std::string name = weight->debugName();
    const size_t end = name.rfind(".weight");
    return name.starts_with("self.") && end != name.npos && end > 5 ? name.substr(5, end - 5) : "";
  }
  if (weight->node()->kind() != c10::prim::GetAttr) return "";
  Value* owner = weight->node()->input();
  if (owner->node()->kind() != c10::prim::GetAttr) return "";
  const std::string parent = path_of(owner);
  return parent + (parent.empty() ? "" : ".") + owner->node()->s(c10::attr::name);
}

Report::Fused describe_fused(Node* node) {
  Report::Fused group = {path_of(node->input(1)), {node->kind().toUnqualString()}, {}};
  const auto has = [&](const char* name) { return !node->namedInput(name)->mustBeNone(); };
  const auto setting = [&](const char* name) {
    return torch::jit::toIValue(node->namedInput(name)).value_or("?");
  };
  if (has("norm_mean")) group.steps.push_back("batch_norm");
  if (has("before")) group.steps.push_back("add");
  if (const std::string name = setting("activation").toStringRef(); name != "none")
    group.steps.push_back(name);
  if (has("after")) group.steps.push_back(setting("after_op").toStringRef());
  if (const c10::IValue dtype = setting("dtype"); dtype.isInt()) group.dtype = dtype.toScalarType();
  return group;
}

// Of a norm or an activation.
Report::Left describe_step(Node* node) {
  const bool is_norm = aten_name(node) == "batch_norm";
  Value* input = node->input(0);
  Node* source = input->node();
  if (source->kind() == kLayoutNode) source = source->input(0)->node();
  const bool follows = is_fused_layer(source);
  const auto why = [&] {
    if (is_norm && torch::jit::constant_as<bool>(node->namedInput("training")) != false)
      return "it uses batch statistics";
    if (!follows) return "it does not directly follow a fused layer";
    if (input->uses().size() > 1) return "its input has another reader";
    if (describe_fused(source).steps.size() > 1)
      return "the layer before it can take no more steps";
    return "its arguments are not constants, something between the layer and it may write to their "
           "tensors, or a switch is off";
  };
  const std::string name = is_norm   ? path_of(node->input(1))
                           : follows ? path_of(source->input(1))
                                     : "";
  return {name, node->kind().toQualString(), why()};
}

void collect_outside_regions(Block* block, std::unordered_set<Node*>& nodes) {
  for (Node* node : outside_autocast_regions(block)) {
    nodes.insert(node);
    for (Block* inner : node->blocks()) collect_outside_regions(inner, nodes);
  }
}

Report describe_method(const torch::jit::Module& module, const torch::jit::Method& method) {
  const std::shared_ptr<Graph> graph = method.graph()->copy();
  const Context context = {{}, &module};
  inline_calls(graph);
  fix_modes(graph, [&](Value* mode) { return known_value(mode, context) == c10::IValue(true); });
  fuse_as_executor(graph, &module);
  std::unordered_set<Node*> outside;
  collect_outside_regions(graph->block(), outside);

  Report report;
  for (Node* node : all_nodes(graph->block())) {
    const std::string_view name = aten_name(node);
    if (is_fused_layer(node)) {
      report.fused.push_back(describe_fused(node));
      continue;
    }
    if (is_stock_layer(node)) {
      const char* obstacle = obstacle_of(node, context);
      report.left.push_back({path_of(node->input(1)), node->kind().toQualString(),
                             obstacle ? obstacle : "it is not optimized, and fusion is off"});
    } else if (name == "batch_norm" ||
               std::ranges::count(ops::activations(), name, &ops::Activation::name)) {
      report.left.push_back(describe_step(node));
    } else {
      continue;
    }
    if (!outside.contains(node)) report.left.back().reason = "it is inside an autocast region";
  }
  return report;
}

}  // namespace
}  // namespace jit

Report explain(const torch::jit::Module& module, const std::string& method) {
  const auto found = module.find_method(method);
  TORCH_CHECK_VALUE(found, "intel_ext::explain: the module has no method '", method, "'");
  return jit::describe_method(module, *found);
}

std::ostream& operator<<(std::ostream& out, const Report& report) {
  std::map<std::string, int> fused, left;
  for (const auto& [name, steps, dtype] : report.fused)
    ++fused[c10::Join(" + ", steps) + (dtype ? c10::str(", in ", *dtype) : "")];
  for (const auto& [name, op, reason] : report.left) ++left[op + ": " + reason];
  out << report.fused.size() << " fused groups, " << report.left.size() << " ops left\n";
  for (const auto& [title, rows] : {std::pair{"Fused", fused}, {"Left on stock ops", left}}) {
    if (!rows.empty()) out << "\n" << title << "\n";
    for (const auto& [row, count] : rows) out << "  " << count << " x " << row << "\n";
  }
  return out;
}

}  // namespace intel_ext
