#include "jit/pass.h"

#include <torch/csrc/jit/passes/constant_propagation.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/passes/pass_manager.h>

#include <atomic>
#include <cstdlib>

#include "jit/rewrites.h"
#include "overrides/overrides.h"

namespace intel_ext {
namespace jit {
namespace {

// Hands the readers of `node`'s result to a new node before it, if its op has a namesake.
bool use_namesake(Node* node) {
  const c10::FunctionSchema* schema = node->kind().is_aten() ? node->maybeSchema() : nullptr;
  if (!schema || !overrides::has_namesake(schema->operator_name())) return false;
  const std::string name = std::string("intel_ext::") + node->kind().toUnqualString();
  Node* ours = node->owningGraph()->create(c10::Symbol::fromQualString(name), node->inputs());
  ours->insertBefore(node)->copyMetadata(node);
  ours->output()->setType(node->output()->type());
  node->output()->replaceAllUsesWith(ours->output());
  return true;
}

void fuse(Block* block, const Context& context) {
  for (Node* node : block->nodes()) {
    for (Block* inner : node->blocks()) fuse(inner, context);
  }
  const std::vector<Group> groups = fuse_groups(block, context);
  if (!groups.empty()) choose_layouts(block, groups, context);
  if (!context.options.aten_overrides) return;
  for (auto it = block->nodes().begin(); it != block->nodes().end(); ++it) {
    if (use_namesake(*it)) it.destroyCurrent();
  }
}

bool environment_allows_fusion() {
  const char* setting = std::getenv("INTEL_EXT_JIT_FUSION");
  if (setting == nullptr) return true;
  const std::string_view value = setting;
  return value != "0" && value != "off" && value != "OFF" && value != "false";
}

std::atomic<bool> fusion_enabled{environment_allows_fusion()};

// The executor runs this on its private copy of a graph, on the second call, so that what is saved
// stays stock.
[[maybe_unused]] const auto registered =
    torch::jit::registerPrePass([](std::shared_ptr<Graph>& graph) {
      if (fusion_enabled.load()) fuse(graph->block(), {{}, nullptr});
    });

}  // namespace

torch::jit::Module fused_clone(const torch::jit::Module& module, const Options& options) {
  // Even a deep copy shares its class, and so its graphs, with the original.
  torch::jit::Module clone = module.clone(/*inplace=*/true);
  for (const torch::jit::Method& method : clone.get_methods()) {
    std::shared_ptr<Graph> graph = method.graph();
    torch::jit::Inline(*graph);
    torch::jit::ConstantPropagationImmutableTypes(graph);
    fuse(graph->block(), {options, &clone});
    torch::jit::EliminateDeadCode(graph);
  }
  return clone;
}

}  // namespace jit

void set_jit_fusion(bool enabled) { jit::fusion_enabled.store(enabled); }

}  // namespace intel_ext
