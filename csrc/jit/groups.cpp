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

// `optimize_for_inference` makes a product with the weight's transpose of each linear layer.
at::Tensor weight_of_product(const Node* node) {
  if (aten_name(node) != "matmul" || node->inputs().size() != 2) return {};
  const auto right = constant(node->input(1));
  if (!right || !right->isTensor()) return {};
  const at::Tensor& matrix = right->toTensor();
  return matrix.dim() == 2 && ops::is_strided(matrix) && !matrix.requires_grad() ? matrix.t()
                                                                                 : at::Tensor();
}

at::Tensor known_weight(Node* layer, const Context& context) {
  if (aten_name(layer) == "matmul") return weight_of_product(layer);
  const auto weight = known_value(argument(layer, "weight"), context);
  return weight && weight->isTensor() ? weight->toTensor() : at::Tensor();
}

bool is_linear(Node* layer) {
  return layer->kind() == kLinearNode || aten_name(layer) == "linear" ||
         aten_name(layer) == "matmul";
}

// The rank that the call expects of its weight, or 0 if it does not say.
int64_t expected_rank(Node* layer) {
  if (is_linear(layer)) return 2;
  const std::string_view name = aten_name(layer);
  if (name.ends_with('d')) return name[name.size() - 2] - '0' + 2;
  Value* stride = argument(layer, "stride");
  if (stride->node()->kind() == prim::ListConstruct) return stride->node()->inputs().size() + 2;
  const auto steps = constant(stride);
  return steps ? steps->toListRef().size() + 2 : 0;
}

std::optional<std::string> padding_name(Node* layer) {
  Value* padding = argument(layer, "padding");
  if (!padding || padding->type() != c10::StringType::get()) return {};
  const auto name = constant(padding);
  return name ? name->toStringRef() : "";
}

// Whether all that it can do is raise an error.
bool is_check(Node* node) {
  if (node->kind() != prim::If || !node->outputs().empty()) return false;
  const auto is_harmless = [](Node* inner) {
    const c10::Symbol kind = inner->kind();
    const std::string_view name = aten_name(inner);
    return kind == prim::RaiseException || kind == prim::Constant || kind == prim::profile ||
           ((name == "format" || name == "dim" || name == "add") && !is_in_place(inner));
  };
  return std::ranges::all_of(node->blocks(), [&](Block* block) {
    return std::ranges::all_of(all_nodes(block), is_harmless);
  });
}

class Chain {
 public:
  // `head` is a stock layer with no obstacle, or one of ours that is open-ended.
  Chain(Node* head, const Context& context)
      : context_(context),
        nodes_{head},
        weight_(known_weight(head, context)),
        is_linear_(is_linear(head)),
        is_traced_(is_fused_layer(head)) {
    is_traced_ ? take_traced_layer() : take_stock_layer();
  }

  void take_tail() {
    if (written_ & ops::kNarrowResult) return;
    take_norm();
    if (!context_.options.epilogues) return;
    take_residual("before");
    take_activation();
    take_residual("after");
  }

  Group collapse() {
    Graph* graph = nodes_[0]->owningGraph();
    const torch::jit::WithInsertPoint here(nodes_.back());
    const c10::Symbol symbol = is_linear_ ? kLinearNode : kConvolutionNode;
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
    Value* result = fused->output();
    if (layout_source_) {
      Value* leader =
          leader_.empty() ? graph->insertConstant(IValue()) : fused->namedInput(leader_);
      result = graph->insert(kLayoutNode, {result, layout_source_, leader});
    }
    last()->replaceAllUsesWith(result);
    const int64_t rank = weight_.defined() ? weight_.dim() : expected_rank(nodes_[0]);
    for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) (*node)->destroy();
    return {fused, rank, weight_, leader_, is_traced_};
  }

 private:
  enum class Stage { layer, norm, before, activation, after };

  Value* input() const { return unprofiled(nodes_[0]->input(0)); }
  Value* last() const { return nodes_.back()->output(); }

  void take_stock_layer() {
    Node* head = nodes_[0];
    for (const char* name : {"input", "weight", "bias", "stride", "padding", "dilation",
                             "transposed", "output_padding", "groups"}) {
      if (Value* value = argument(head, name)) arguments_[name] = value;
    }
    if (aten_name(head) == "matmul") arguments_ = {{"input", input()}, {"weight", IValue(weight_)}};
    if (aten_name(head).starts_with("conv_transpose")) arguments_["transposed"] = IValue(true);
    if (const auto name = padding_name(head)) {
      if (name == "same") written_ |= ops::kSamePadding;
      arguments_.erase("padding");
    }
    const Options& options = context_.options;
    arguments_["prepack"] = IValue(options.weights_prepack);
    arguments_["auto_kernel"] = IValue(options.auto_kernel_selection);
    arguments_["winograd"] = IValue(options.winograd);
    if (options.dtype) arguments_["dtype"] = IValue(*options.dtype);
  }

  void take_traced_layer() {
    Node* head = nodes_[0];
    for (const c10::Argument& formal : head->schema().arguments())
      arguments_[formal.name()] = argument(head, formal.name().c_str());
    written_ = constant(argument(head, "as_written"))->toInt() & ~ops::kOpenEnded;
    if (!is_none(argument(head, "norm_mean"))) taken_ = Stage::norm;
    if (!is_none(argument(head, "before"))) taken_ = Stage::before;
    if (constant(argument(head, "activation")) != IValue("none")) taken_ = Stage::activation;
    if (!is_none(argument(head, "after"))) taken_ = Stage::after;
    keeps_rank_ = taken_ <= Stage::norm;

    Node* node = only_reader();
    if (node && node->kind() == kLayoutNode && node->input(0) == last() &&
        is_none(node->input(2))) {
      layout_source_ = unprofiled(node->input(1));
      nodes_.push_back(node);
    }
  }

  void take_norm() {
    if (!(is_linear_ ? context_.options.linear_bn_folding : context_.options.conv_bn_folding))
      return;
    Node* node = next_step(Stage::norm);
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
    const bool is_before = place == "before";
    Node* node = next_step(is_before ? Stage::before : Stage::after);
    if (!node) return;
    const std::string_view name = aten_name(node);
    if (!(name == "add" && node->inputs().size() == 3 && number(node->input(2)) == 1.0) &&
        !(name == "mul" && node->inputs().size() == 2 && !is_before)) {
      return;
    }
    const bool ours_first = node->input(0) == last();
    Value* residual = unprofiled(node->input(ours_first ? 1 : 0));
    if (!residual->type()->cast<c10::TensorType>()) return;
    // In squeeze-and-excite the residual is larger than the layer's result.
    if (is_pooled(input()) && !is_pooled(residual)) return;
    if (is_in_place(node)) {
      if (!ours_first) return;  // `residual += y` writes to a tensor that others may read
      written_ |= is_before ? ops::kBeforeInPlace : ops::kAfterInPlace;
    }
    arguments_[place] = residual;
    if (!is_before) arguments_["after_op"] = IValue(std::string(name));
    if (!ours_first && is_traced_ && !layout_source_) {
      written_ |= is_before ? ops::kBeforeFirst : ops::kAfterFirst;
    } else if (!ours_first) {
      leader_ = place;
    }
    keeps_rank_ = false;
    nodes_.push_back(node);
  }

  // The table's names are aten's, and its arguments are those of the aten op, in order.
  void take_activation() {
    Node* node = next_step(Stage::activation);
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
      if (!is_stored(slope)) return;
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

  Node* next_step(Stage stage) const { return stage > taken_ ? only_reader() : nullptr; }

  // The last step's only reader, if the layer may move to it.
  Node* only_reader() const {
    drop_profiles(last());
    // A scripted norm checks its input's rank, which is that of the layer's input.
    for (const auto& use : torch::jit::use_list(last()->uses())) {
      if (keeps_rank_ && aten_name(use.user) == "dim") use.user->replaceInput(0, input());
    }
    if (last()->uses().size() != 1) return nullptr;
    Node* reader = last()->uses()[0].user;
    if (reader->owningBlock() != nodes_[0]->owningBlock()) return nullptr;
    if (!reader->kind().is_aten() && reader->kind() != kLayoutNode) return nullptr;

    std::unordered_set<Value*> made_since;
    for (Node* node = nodes_[0]->next(); node != reader; node = node->next()) {
      const auto kind = node->kind();
      if (std::ranges::count(nodes_, node) || kind == prim::Constant || kind == prim::profile ||
          kind == prim::GetAttr || kind == prim::ListConstruct || is_check(node)) {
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
  bool is_linear_;
  bool is_traced_;
  Stage taken_ = Stage::layer;      // by the trace
  Value* layout_source_ = nullptr;  // of the intel_ext::match_layout that the trace has next
  bool keeps_rank_ = true;
  int64_t written_ = ops::kAsWritten;
  std::string leader_;
};

}  // namespace

bool is_pooled(Value* value) {
  Node* maker = unprofiled(value)->node();
  if (is_fused_layer(maker) || maker->kind() == kLayoutNode) return is_pooled(maker->input(0));
  const std::string_view name = maker->kind().toUnqualString();  // a trace may have our namesake
  return name == "adaptive_avg_pool2d" || name == "mean";
}

bool is_stock_layer(const Node* node) {
  static const std::unordered_set<std::string_view> kNames = {
      "linear",           "conv1d",           "conv2d",      "conv3d",       "conv_transpose1d",
      "conv_transpose2d", "conv_transpose3d", "convolution", "_convolution", "_convolution_mode"};
  return kNames.contains(aten_name(node)) || weight_of_product(node).defined();
}

const char* obstacle_of(Node* layer, const Context& context) {
  if (!layer->maybeSchema() || layer->schema().is_mutable()) return "it writes to a given tensor";
  const at::Tensor weight = known_weight(layer, context);
  if (weight.defined()) {
    if (weight.layout() != at::kStrided || !ops::has_kernels(weight.scalar_type()))
      return "its weight is not a dense tensor of fp32, bf16 or fp16";
    if (is_linear(layer) ? weight.dim() != 2 : weight.dim() < 3)
      return "its weight has too few or too many axes";
  } else if (!is_stored(argument(layer, "weight")) || !expected_rank(layer)) {
    return "its weight is computed, or passed in, on each call";
  }
  const auto padding = padding_name(layer);
  return !padding || padding == "same" || padding == "valid" ? nullptr
                                                             : "its padding is not a constant";
}

bool is_open_ended(Node* node) {
  const auto written = is_fused_layer(node) ? constant(argument(node, "as_written")) : std::nullopt;
  return written && (written->toInt() & ops::kOpenEnded);
}

std::vector<Group> fuse_groups(Block* block, const Context& context) {
  // No layer is ever part of another's tail, so these outlive the earlier chains.
  std::vector<Node*> heads;
  for (Node* node : outside_autocast_regions(block)) {
    if (is_stock_layer(node) ? !obstacle_of(node, context) : is_open_ended(node))
      heads.push_back(node);
  }
  std::vector<Group> groups;
  for (Node* head : heads) {
    Chain chain(head, context);
    chain.take_tail();
    groups.push_back(chain.collapse());
  }
  return groups;
}

}  // namespace intel_ext::jit
