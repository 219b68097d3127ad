// layer -> [norm] -> [+ before] -> [activation] -> [+ or * after]

#include <map>
#include <unordered_set>

#include "jit/rewrites.h"
#include "ops/activations.h"
#include "ops/as_written.h"
#include "ops/host.h"

namespace intel_ext::jit {
namespace {

namespace prim = c10::prim;
using c10::IValue;

// An argument of our op: a value of the graph, or a constant that is inserted with the node.
using Argument = std::variant<Value*, IValue>;

std::optional<IValue> constant(Value* value) { return torch::jit::toIValue(unprofiled(value)); }

Value* argument(Node* node, const char* name) {
  const auto index = node->schema().argumentIndexWithName(name);
  return index ? unprofiled(node->input(*index)) : nullptr;
}

std::optional<double> number(Value* value) {
  const auto found = constant(value);
  if (!found || !(found->isDouble() || found->isInt())) return {};
  const double x = found->toScalar().toDouble();
  return std::isnan(x) ? std::nullopt : std::optional(x);
}

bool is_none(Value* value) { return value->mustBeNone(); }

bool is_layer(std::string_view name) {
  static const std::unordered_set<std::string_view> kNames = {
      "linear",           "conv1d",           "conv2d",      "conv3d",       "conv_transpose1d",
      "conv_transpose2d", "conv_transpose3d", "convolution", "_convolution", "_convolution_mode"};
  return kNames.contains(name);
}

class Chain {
 public:
  Chain(Node* head, const Context& context) : context_(context), nodes_{head} {}

  // False unless the head is a layer that the op does exactly.
  bool take_layer() {
    Node* head = nodes_[0];
    if (!head->maybeSchema() || head->schema().is_mutable()) return false;
    const auto weight = known_value(argument(head, "weight"), context_);
    if (!weight || !weight->isTensor()) return false;
    weight_ = weight->toTensor();
    is_linear_ = aten_name(head) == "linear";
    if (weight_.layout() != at::kStrided || !ops::has_kernels(weight_.scalar_type()) ||
        (is_linear_ ? weight_.dim() != 2 : weight_.dim() < 3)) {
      return false;
    }
    for (const char* name : {"input", "weight", "bias", "stride", "padding", "dilation",
                             "transposed", "output_padding", "groups"}) {
      if (Value* value = argument(head, name)) arguments_[name] = value;
    }
    if (aten_name(head).starts_with("conv_transpose")) arguments_["transposed"] = IValue(true);

    const Options& options = context_.options;
    arguments_["prepack"] = IValue(options.weights_prepack);
    arguments_["auto_kernel"] = IValue(options.auto_kernel_selection);
    arguments_["winograd"] = IValue(options.winograd);
    if (options.dtype) arguments_["dtype"] = IValue(*options.dtype);
    return is_linear_ || argument(head, "padding")->type() != c10::StringType::get() ||
           take_named_padding();
  }

  void take_norm() {
    if (!(is_linear_ ? context_.options.linear_bn_folding : context_.options.conv_bn_folding))
      return;
    Node* node = next_step();
    if (!node || aten_name(node) != "batch_norm" || node->input(0) != last()) return;
    const auto training = constant(argument(node, "training"));
    if (!training || training->toBool() || is_none(argument(node, "running_mean"))) return;
    for (const auto& [ours, theirs] : {std::pair{"norm_mean", "running_mean"},
                                       {"norm_var", "running_var"},
                                       {"norm_weight", "weight"},
                                       {"norm_bias", "bias"},
                                       {"norm_eps", "eps"}}) {
      arguments_[ours] = argument(node, theirs);
    }
    nodes_.push_back(node);
  }

  void take_residual(const std::string& place) {
    Node* node = next_step();
    if (!node) return;
    const std::string_view name = aten_name(node);
    if (!(name == "add" && node->inputs().size() == 3 && number(node->input(2)) == 1.0) &&
        !(name == "mul" && node->inputs().size() == 2 && place == "after")) {
      return;
    }
    const bool ours_first = node->input(0) == last();
    Value* residual = unprofiled(node->input(ours_first ? 1 : 0));
    if (!residual->type()->cast<c10::TensorType>()) return;
    if (is_in_place(node)) {
      if (!ours_first) return;  // `residual += y` writes to a tensor that others may read
      written_ |= place == "before" ? ops::kBeforeInPlace : ops::kAfterInPlace;
    }
    arguments_[place] = residual;
    if (place == "after") arguments_["after_op"] = IValue(std::string(name));
    if (!ours_first) leader_ = place;
    nodes_.push_back(node);
  }

  // The table's names are aten's, and its arguments are those of the aten op, in order.
  void take_activation() {
    Node* node = next_step();
    if (!node || !node->maybeSchema() || node->input(0) != last()) return;
    std::string name(aten_name(node));
    std::vector<Value*> inputs(node->inputs().begin() + 1, node->inputs().end());
    Value* slope = nullptr;
    if (name == "gelu" && inputs.size() == 1) {
      const auto approximate = constant(inputs[0]);
      if (!approximate) return;
      if (approximate->toStringRef() != "none") name += "_" + approximate->toStringRef();
      inputs.clear();
    } else if (name == "elu" && inputs.size() == 3) {
      if (number(inputs[1]) != 1.0 || number(inputs[2]) != 1.0) return;
      inputs.resize(1);
    } else if (name == "prelu") {
      slope = unprofiled(inputs[0]);
      if (!known_value(slope, context_)) return;
      inputs.clear();
    } else if (name == "clamp_min" || name == "clamp_max") {
      inputs.insert(name == "clamp_min" ? inputs.end() : inputs.begin(), nullptr);
      name = "clamp";
    }

    const auto table = ops::activations();
    const auto* activation = std::ranges::find(table, name, &ops::Activation::name);
    if (activation == table.end() || inputs.size() != activation->arity) return;
    std::vector<double> values;
    for (Value* input : inputs) {
      const auto value =
          !input || is_none(input) ? activation->defaults[values.size()] : number(input);
      if (!value) return;
      values.push_back(*value);
    }
    arguments_["activation"] = IValue(name);
    arguments_["activation_args"] = IValue(values);
    if (slope) arguments_["slope"] = slope;
    nodes_.push_back(node);
  }

  Group collapse() {
    Graph* graph = nodes_[0]->owningGraph();
    const torch::jit::WithInsertPoint here(nodes_.back());
    const auto symbol =
        c10::Symbol::fromQualString(is_linear_ ? "intel_ext::linear" : "intel_ext::convolution");
    arguments_["as_written"] = IValue(written_);
    std::vector<Value*> inputs;
    for (const c10::Argument& formal :
         torch::jit::getAllOperatorsFor(symbol).at(0)->schema().arguments()) {
      const auto found = arguments_.find(formal.name());
      const Argument given =
          found != arguments_.end() ? found->second : Argument(*formal.default_value());
      Value* const* value = std::get_if<Value*>(&given);
      inputs.push_back(value ? *value : graph->insertConstant(std::get<IValue>(given)));
    }
    Node* fused = graph->insertNode(graph->create(symbol, inputs));
    fused->setSourceRange(nodes_[0]->sourceRange());
    last()->replaceAllUsesWith(fused->output());
    for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) (*node)->destroy();
    return {fused, weight_, leader_};
  }

 private:
  Value* last() const { return nodes_.back()->output(); }

  bool take_named_padding() {
    const auto name = constant(argument(nodes_[0], "padding"));
    if (!name || (name->toStringRef() != "same" && name->toStringRef() != "valid")) return false;
    if (name->toStringRef() == "same") written_ |= ops::kSamePadding;
    arguments_.erase("padding");
    return true;
  }

  // The last step's only reader, if the layer may move to it.
  Node* next_step() const {
    drop_profiles(last());
    if (last()->uses().size() != 1) return nullptr;
    Node* reader = last()->uses()[0].user;
    if (reader->owningBlock() != nodes_[0]->owningBlock() || !reader->kind().is_aten())
      return nullptr;

    std::unordered_set<Value*> made_since;
    for (Node* node = nodes_[0]->next(); node != reader; node = node->next()) {
      const auto kind = node->kind();
      if (std::ranges::count(nodes_, node) || kind == prim::Constant || kind == prim::profile ||
          kind == prim::GetAttr || kind == prim::ListConstruct) {
        continue;
      }
      const c10::FunctionSchema* schema = node->maybeSchema();
      if (!schema || !node->blocks().empty() || node->hasSideEffects()) return nullptr;
      const bool writes_own = is_in_place(node) && made_since.contains(unprofiled(node->input(0)));
      if (schema->is_mutable() && !writes_own) return nullptr;
      if (node->outputs().size() == 1 && (writes_own || !schema->hasAnyAliasInfo()) &&
          !may_return_input(node)) {
        made_since.insert(node->output());
      }
    }
    return reader;
  }

  // Their schemas do not say so.
  static bool may_return_input(Node* node) {
    return aten_name(node).ends_with("dropout") || aten_name(node) == "type_as";
  }

  const Context& context_;
  std::vector<Node*> nodes_;
  std::map<std::string, Argument> arguments_;
  at::Tensor weight_;
  bool is_linear_ = false;
  int64_t written_ = ops::kAsWritten;
  std::string leader_;
};

}  // namespace

std::optional<IValue> known_value(Value* value, const Context& context) {
  value = unprofiled(value);
  if (context.self && value == value->owningGraph()->inputs()[0]) return context.self->_ivalue();
  if (value->node()->kind() != prim::GetAttr) return constant(value);
  const auto owner = known_value(value->node()->input(), context);
  if (!owner || !owner->isObject()) return {};
  return owner->toObject()->getAttr(value->node()->s(c10::attr::name));
}

std::vector<Node*> outside_autocast_regions(Block* block) {
  std::vector<Node*> nodes;
  int depth = 0;
  for (Node* node : block->nodes()) {
    const bool is_edge = node->kind() == prim::Enter || node->kind() == prim::Exit;
    if (is_edge && node->input(0)->type()->str().ends_with(".autocast")) {
      depth += node->kind() == prim::Enter ? 1 : -1;
    } else if (depth == 0) {
      nodes.push_back(node);
    }
  }
  return nodes;
}

std::vector<Group> fuse_groups(Block* block, const Context& context) {
  // No layer is ever part of another's tail, so these outlive the earlier chains.
  std::vector<Node*> heads;
  for (Node* node : outside_autocast_regions(block)) {
    if (is_layer(aten_name(node))) heads.push_back(node);
  }
  std::vector<Group> groups;
  for (Node* head : heads) {
    Chain chain(head, context);
    if (!chain.take_layer()) continue;
    chain.take_norm();
    if (context.options.epilogues) {
      chain.take_residual("before");
      chain.take_activation();
      chain.take_residual("after");
    }
    groups.push_back(chain.collapse());
  }
  return groups;
}

}  // namespace intel_ext::jit
