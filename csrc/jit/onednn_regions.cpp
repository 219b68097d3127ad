// `optimize_for_inference` moves runs of ops onto oneDNN's opaque tensors, between aten::to_mkldnn
// and aten::to_dense. It takes only ops that write to nothing, and then has some of them reuse an
// operand that is dead. So each can have a result of its own again.

#include <unordered_set>

#include "jit/rewrites.h"

namespace intel_ext::jit {
namespace {

// Without its namespace, and without the mark of an op that works in place.
std::string_view bare_name(const Node* node) {
  std::string_view name = node->kind().toUnqualString();
  if (name.ends_with('_')) name.remove_suffix(1);
  return node->kind().is_aten() || node->kind().is_prim() ? name : "";
}

// The ATen op that does the same to ordinary tensors, or null.
const char* dense_op(const Node* node) {
  static const std::unordered_map<std::string_view, const char*> kOwnOps = {
      {"MKLDNNHardSwish", "hardswish"},  {"MKLDNNHardSigmoid", "hardsigmoid"},
      {"MKLDNNHardTanh", "hardtanh"},    {"MKLDNNClamp", "clamp"},
      {"MKLDNNLayerNorm", "layer_norm"}, {"MKLDNNScalarMul", "mul"}};
  const std::string_view name = bare_name(node);
  if (const auto found = kOwnOps.find(name); found != kOwnOps.end()) return found->second;
  for (const char* same :
       {"add", "mul", "relu", "gelu", "prelu", "sigmoid", "tanh", "batch_norm", "max_pool2d",
        "max_pool3d", "avg_pool2d", "avg_pool3d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"}) {
    if (name == same) return same;
  }
  return nullptr;
}

// The regions' nodes, or none if an opaque tensor goes anywhere else, as a model's own may.
std::vector<Node*> onednn_nodes(Block* block) {
  std::vector<Node*> nodes;
  std::unordered_set<Node*> readers;
  for (Node* node : block->nodes()) {
    const std::string_view name = bare_name(node);
    const bool starts =
        name == "ConstantMKLDNNTensor" || (name == "to_mkldnn" && node->input(1)->mustBeNone());
    if (!readers.erase(node) && !starts) continue;
    nodes.push_back(node);
    if (name == "to_dense" && node->input(1)->mustBeNone()) continue;
    if (name == "mkldnn_convolution") {
      if (!node->kind().is_prim() ||
          bare_name(unprofiled(node->input(1))->node()) != "ConstantMKLDNNTensor") {
        return {};
      }
    } else if (!starts && name != "BroadcastMKLDNNTensors" && name != "profile" &&
               !dense_op(node)) {
      return {};
    }
    for (Value* value : node->outputs()) {
      for (const auto& use : value->uses()) readers.insert(use.user);
    }
  }
  const auto convolves = [](Node* node) { return bare_name(node) == "mkldnn_convolution"; };
  return readers.empty() && std::ranges::any_of(nodes, convolves) ? nodes : std::vector<Node*>();
}

void make_dense(Node* node) {
  Graph* graph = node->owningGraph();
  const torch::jit::WithInsertPoint here(node);
  const std::string_view name = bare_name(node);
  std::vector<Value*> inputs = node->inputs().vec();
  if (name == "mkldnn_convolution") {
    const bool is_volume = torch::jit::toIValue(inputs[1])->toTensor().dim() == 5;
    replace_node(node, is_volume ? c10::aten::conv3d : c10::aten::conv2d, inputs);
  } else if (name == "to_dense") {
    Value* none = graph->insertConstant(c10::IValue());
    replace_node(node, kLayoutNode, {inputs[0], none, none});
  } else if (const char* op = dense_op(node)) {
    for (const char* bound : {"min_val", "max_val"}) {
      const auto attribute = c10::Symbol::attr(bound);
      if (node->hasAttribute(attribute))
        inputs.push_back(graph->insertConstant(node->f(attribute)));
    }
    replace_node(node, c10::Symbol::aten(op), inputs);
  } else {
    if (name == "ConstantMKLDNNTensor") {
      inputs = {graph->insertConstant(node->t(c10::attr::value).to_dense())};
      inputs[0]->copyMetadata(node->output());
    }
    for (size_t i = 0; i < node->outputs().size(); ++i)
      node->output(i)->replaceAllUsesWith(inputs[i]);
    node->destroy();
  }
}

}  // namespace

void leave_onednn_regions(Block* block) {
  for (Node* node : onednn_nodes(block)) make_dense(node);
}

}  // namespace intel_ext::jit
