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
  Node* node;  // intel_ext::convolution or intel_ext::linear
  at::Tensor weight;
  std::string leader;  // names the residual that stock takes the result's layout from, if any
};

// Torch casts the operands of the stock ops in such a region, and would not know ours.
std::vector<Node*> outside_autocast_regions(Block* block);

// Makes one node of each layer and its tail.
std::vector<Group> fuse_groups(Block* block, const Context& context);

// Keeps results channels-last while nothing can tell, and restores stock's layout otherwise.
void choose_layouts(Block* block, const std::vector<Group>& groups, const Context& context);

// "relu" for aten::relu and aten::relu_, and empty for anything outside aten.
inline std::string_view aten_name(const Node* node) {
  if (!node->kind().is_aten()) return {};
  std::string_view name = node->kind().toUnqualString();
  if (name.ends_with('_')) name.remove_suffix(1);
  return name;
}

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

// A constant's value, or that of one of the module's attributes.
std::optional<c10::IValue> known_value(Value* value, const Context& context);

}  // namespace intel_ext::jit
