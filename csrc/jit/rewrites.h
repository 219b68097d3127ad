// The steps of the pass, each on one block of a graph. They mirror intel_ext/fusion, but know no
// shapes: the executor reuses a fused graph for any input, so the ops must cope.
#pragma once

#include <torch/csrc/jit/ir/ir.h>

#include "jit/pass.h"

namespace intel_ext::jit {

using torch::jit::Block;
using torch::jit::Graph;
using torch::jit::Node;
using torch::jit::Value;

struct Context {
  Options options;
  const torch::jit::Module* self;  // the graph's first input, if known
};

struct Group {
  Node* node;          // intel_ext::convolution or intel_ext::linear
  int64_t rank;        // of its weight
  at::Tensor weight;   // undefined for an attribute of a module that is not known
  std::string leader;  // names the residual that stock takes the result's layout from, if any
  bool is_traced;      // a trace made it, and restores its result's layout
};

inline const c10::Symbol kLinearNode = c10::Symbol::fromQualString("intel_ext::linear");
inline const c10::Symbol kConvolutionNode = c10::Symbol::fromQualString("intel_ext::convolution");
inline const c10::Symbol kLayoutNode = c10::Symbol::fromQualString("intel_ext::match_layout");

void inline_calls(const std::shared_ptr<Graph>& graph);

// Those of inner blocks too, each after its owner.
std::vector<Node*> all_nodes(Block* block);

// Torch casts the operands of the stock ops in such a region, and would not know ours.
std::vector<Node*> outside_autocast_regions(Block* block);

// Puts ordinary tensors and ops back where `optimize_for_inference` has put oneDNN's.
void leave_onednn_regions(Block* block);

// If norms ask for their module's mode, gives the graph a branch for when all is in eval mode.
void split_by_mode(const std::shared_ptr<Graph>& graph);

// Has each question about a module's mode answered for good.
void fix_modes(std::shared_ptr<Graph> graph, const std::function<bool(Value*)>& trains);

// Whether it is a stock convolution or linear layer.
bool is_stock_layer(const Node* node);

// Why the op cannot stand for that layer, or null if it can.
const char* obstacle_of(Node* layer, const Context& context);

// Whether it is one of our layers, and may take more steps.
bool is_open_ended(Node* node);

// Makes one node of each layer and its tail.
std::vector<Group> fuse_groups(Block* block, const Context& context);

// Keeps results channels-last while nothing can tell, and restores stock's layout otherwise.
void choose_layouts(Block* block, const std::vector<Group>& groups, const Context& context);

// Whether it is a stock op for which we have one of the same name and arguments.
bool has_namesake(Node* node);

inline bool is_our_op(const Node* node) { return node->kind().ns() == kLinearNode.ns(); }

inline bool is_fused_layer(const Node* node) {
  return node->kind() == kLinearNode || node->kind() == kConvolutionNode;
}

// "relu" for aten::relu and aten::relu_, and empty for anything outside aten.
inline std::string_view aten_name(const Node* node) {
  if (!node->kind().is_aten()) return {};
  std::string_view name = node->kind().toUnqualString();
  if (name.ends_with('_')) name.remove_suffix(1);
  return name;
}

// Whether it comes from a global pool, through nothing but fused groups.
bool is_pooled(Value* value);

inline bool is_in_place(const Node* node) {
  return node->kind().is_aten() && std::string_view(node->kind().toUnqualString()).ends_with('_');
}

// The executor wraps each use of a tensor in a prim::profile node. These look through them.
inline Value* unprofiled(Value* value) {
  while (value->node()->kind() == c10::prim::profile) value = value->node()->input();
  return value;
}

inline void drop_profiles(Value* value) {
  for (size_t i = 0; i < value->uses().size();) {
    Node* user = value->uses()[i].user;
    if (user->kind() == c10::prim::profile) {
      user->output()->replaceAllUsesWith(value);
      user->destroy();
    } else {
      ++i;
    }
  }
}

// Whether it is a constant or an attribute, and so lasts from one call to the next.
inline bool is_stored(Value* value) {
  const c10::Symbol kind = unprofiled(value)->node()->kind();
  return kind == c10::prim::Constant || kind == c10::prim::GetAttr;
}

// Puts an op with the same results in the place of `node`.
inline void replace_node(Node* node, c10::Symbol kind, at::ArrayRef<Value*> inputs) {
  Node* other = node->owningGraph()->create(kind, inputs, node->outputs().size());
  other->insertBefore(node)->copyMetadata(node);
  for (size_t i = 0; i < node->outputs().size(); ++i)
    other->output(i)->setType(node->output(i)->type());
  node->replaceAllUsesWith(other);
  node->destroy();
}

// A constant's value, or that of one of the module's attributes.
std::optional<c10::IValue> known_value(Value* value, const Context& context);

}  // namespace intel_ext::jit
