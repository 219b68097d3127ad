#include "jit/pass.h"

#include <torch/csrc/jit/passes/constant_propagation.h>
#include <torch/csrc/jit/passes/pass_manager.h>

#include <atomic>
#include <cstdlib>

#include "jit/rewrites.h"

namespace intel_ext {
namespace jit {
namespace {

// Puts intel_ext's op of the same name and arguments in the place of `node`.
void use_our_op(Node* node) {
  const std::string name = std::string("intel_ext::") + node->kind().toUnqualString();
  replace_node(node, c10::Symbol::fromQualString(name), node->inputs());
}

// On a GPU ours may have no kernels, and torchvision's have.
void use_our_detection_ops(Block* block, const Context& context) {
  const std::vector<Node*> nodes = all_nodes(block);
  for (Node* node : nodes) {
    const auto weight = is_fused_layer(node) ? known_value(node->input(1), context) : std::nullopt;
    if (is_fused_layer(node) && !(weight && weight->isTensor() && weight->toTensor().is_cpu()))
      return;
  }
  for (Node* node : nodes) {
    const std::string_view name = node->kind().toQualString();
    if (name == "torchvision::nms" || name == "torchvision::roi_align") use_our_op(node);
  }
}

// Such a dropout returns its very input.
void drop_idle_dropouts(Block* block) {
  for (Node* node : outside_autocast_regions(block)) {
    const std::string_view name = aten_name(node);
    if ((name == "dropout" || name == "feature_dropout") &&
        torch::jit::constant_as<bool>(node->input(2)) == false) {
      node->output()->replaceAllUsesWith(node->input(0));
      node->destroy();
    }
  }
}

void fuse_block(Block* block, const Context& context) {
  for (Node* node : outside_autocast_regions(block)) {
    for (Block* inner : node->blocks()) fuse_block(inner, context);
  }
  leave_onednn_regions(block);
  if (context.options.epilogues) drop_idle_dropouts(block);
  const std::vector<Group> groups = fuse_groups(block, context);
  if (!groups.empty()) choose_layouts(block, groups, context);
  if (!context.options.aten_overrides) return;
  for (Node* node : outside_autocast_regions(block)) {
    if (has_namesake(node)) use_our_op(node);
  }
}

void fuse_graph(const std::shared_ptr<Graph>& graph, const Context& context) {
  if (context.options.conv_bn_folding) split_by_mode(graph);
  fuse_block(graph->block(), context);
  if (context.options.aten_overrides) use_our_detection_ops(graph->block(), context);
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
[[maybe_unused]] const auto registered = torch::jit::registerPrePass(
    [](std::shared_ptr<Graph>& graph) { fuse_as_executor(graph, nullptr); });

}  // namespace

void fuse_as_executor(const std::shared_ptr<Graph>& graph, const torch::jit::Module* self) {
  const auto owner =
      graph->inputs().empty() ? nullptr : graph->inputs()[0]->type()->cast<c10::ClassType>();
  if (owner && owner->hasConstant(kStockMark)) return;
  // A trace of an optimized model is finished even where no other graph is fused.
  const std::vector<Node*> nodes = all_nodes(graph->block());
  const auto traced = std::ranges::find_if(nodes, is_open_ended);
  if (!fusion_enabled.load() && (traced == nodes.end() || !environment_allows_fusion())) return;
  Options options;
  if (traced != nodes.end()) {
    const auto is_on = [&](const char* name) {
      return torch::jit::constant_as<bool>((*traced)->namedInput(name)) != false;
    };
    options.auto_kernel_selection = is_on("auto_kernel");
    options.winograd = is_on("winograd");
  }
  fuse_graph(graph, {options, self});
}

void fuse_method(std::shared_ptr<Graph> graph, const torch::jit::Module& self,
                 const Options& options) {
  inline_calls(graph);
  torch::jit::ConstantPropagationImmutableTypes(graph);
  fuse_graph(graph, {options, &self});
  drop_unused_operands(graph->block());
}

}  // namespace jit

void optimize(torch::jit::Module& module, std::optional<at::ScalarType> dtype) {
  if (dtype == at::kFloat) dtype.reset();
  TORCH_CHECK_VALUE(!dtype || dtype == at::kBFloat16 || dtype == at::kHalf,
                    "intel_ext::optimize: dtype must be Float, BFloat16 or Half, but got ", *dtype);
  jit::fuse_module(module, {.dtype = dtype});
}

void set_jit_fusion(bool enabled) { jit::fusion_enabled.store(enabled); }

}  // namespace intel_ext
