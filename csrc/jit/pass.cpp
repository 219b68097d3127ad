#include "jit/pass.h"

#include <torch/csrc/jit/passes/constant_propagation.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/passes/pass_manager.h>

#include <atomic>
#include <cstdlib>

#include "jit/rewrites.h"
#include "overrides/overrides.h"

namespace intel_ext {
namespace jit {
namespace {

// Replaces `node`, if its op has a namesake.
void use_namesake(Node* node) {
  const c10::FunctionSchema* schema = node->kind().is_aten() ? node->maybeSchema() : nullptr;
  if (!schema || !overrides::has_namesake(schema->operator_name())) return;
  const std::string name = std::string("intel_ext::") + node->kind().toUnqualString();
  Node* ours = node->owningGraph()->create(c10::Symbol::fromQualString(name), node->inputs());
  ours->insertBefore(node)->copyMetadata(node);
  ours->output()->setType(node->output()->type());
  node->output()->replaceAllUsesWith(ours->output());
  node->destroy();
}

void fuse(Block* block, const Context& context) {
  for (Node* node : outside_autocast_regions(block)) {
    for (Block* inner : node->blocks()) fuse(inner, context);
  }
  const std::vector<Group> groups = fuse_groups(block, context);
  if (!groups.empty()) choose_layouts(block, groups, context);
  if (!context.options.aten_overrides) return;
  for (Node* node : outside_autocast_regions(block)) use_namesake(node);
}

// Dead ops are left to the executor. One more pass over them than stock makes could drop a norm
// that updates its statistics, or a random draw.
void drop_unused_operands(Block* block) {
  for (auto node = block->nodes().rbegin(); node != block->nodes().rend(); ++node) {
    for (Block* inner : node->blocks()) drop_unused_operands(inner);
    const c10::Symbol kind = node->kind();
    const bool is_operand = kind == c10::prim::Constant || kind == c10::prim::ListConstruct ||
                            kind == c10::prim::GetAttr;
    if (is_operand && !node->hasUses()) node.destroyCurrent();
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

void fuse_method(std::shared_ptr<Graph> graph, const torch::jit::Module& self,
                 const Options& options) {
  // Or inlining would put the casts of the caller's autocast into the graph.
  const c10::impl::ExcludeDispatchKeyGuard plain(c10::autocast_dispatch_keyset);
  torch::jit::Inline(*graph);
  torch::jit::ConstantPropagationImmutableTypes(graph);
  fuse(graph->block(), {options, &self});
  drop_unused_operands(graph->block());
}

}  // namespace jit

void set_jit_fusion(bool enabled) { jit::fusion_enabled.store(enabled); }

}  // namespace intel_ext
