// A value is private while its layout may differ from stock's. If anything that might read strides
// can reach it, intel_ext::match_layout gives it stock's layout right where it is made, so that all
// its readers and writers still share one tensor. One that the graph has already, as a trace does,
// is dropped if nothing that follows can tell.

#include <torch/library.h>

#include <unordered_map>
#include <unordered_set>

#include "jit/rewrites.h"
#include "ops/activations.h"
#include "ops/as_written.h"
#include "ops/checks.h"

namespace intel_ext::jit {
namespace {

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

bool is_false(Value* value) { return torch::jit::constant_as<bool>(value) == false; }

// A trace of an optimized model has the namesakes of some stock ops.
std::string_view stock_name(Node* node) {
  const std::string_view name = node->kind().toUnqualString();
  const bool is_namesake =
      is_our_op(node) && (name.ends_with("pool2d") || is_one_of(name, {"mean", "layer_norm"}));
  return is_namesake ? name : aten_name(node);
}

// Whether the result is, or may be, the first input itself.
bool aliases(Node* node) {
  return is_in_place(node) ||
         is_one_of(aten_name(node), {"dropout", "_autocast_to_reduced_precision",
                                     "_autocast_to_full_precision", "to"});
}

// Whether the node takes any layout, and its result has the same.
bool follows_layout(Node* node) {
  const std::string_view name = stock_name(node);
  if (node->kind() == c10::prim::ListConstruct) {
    return std::ranges::all_of(node->output()->uses(),
                               [](const auto& use) { return aten_name(use.user) == "cat"; });
  }
  if (name.empty() || node->outputs().size() != 1 || !node->maybeSchema()) return false;
  if (node->schema().is_mutable() && !is_in_place(node)) return false;
  if (name == "dropout") return is_false(node->input(2));
  if (name == "batch_norm") return is_false(node->namedInput("training"));
  if (name == "pad") return torch::jit::toIValue(node->input(2)) == c10::IValue("constant");
  if (name == "to") return node->inputs().back()->mustBeNone();  // its memory format
  return std::ranges::count(ops::activations(), name, &ops::Activation::name) > 0 ||
         is_one_of(name, {"add", "sub", "mul", "div", "cat", "constant_pad_nd", "max_pool2d",
                          "avg_pool2d", "adaptive_avg_pool2d", "upsample_nearest2d",
                          "upsample_bilinear2d", "_autocast_to_reduced_precision",
                          "_autocast_to_full_precision"});
}

class Analysis {
 public:
  Analysis(Block* block, const std::vector<Group>& groups, const Context& context)
      : block_(block), context_(context) {
    for (const Group& group : groups) groups_[group.node] = &group;
    // Restoring one operand of an op can force the others, so this runs until nothing changes.
    while (expose()) {
    }
  }

  void apply() {
    Graph* graph = block_->owningGraph();
    std::vector<Node*> needless;
    for (Value* value : order_) {
      Node* node = value->node();
      const torch::jit::WithInsertPoint before(node);
      if (groups_.contains(node) && is_convolution(node) && context_.options.channels_last) {
        node->replaceInput(*node->schema().argumentIndexWithName("channels_last"),
                           graph->insertConstant(true));
      }
      if (restored_.contains(value)) {
        restore(value);
      } else if (node->kind() == kLayoutNode) {
        needless.push_back(node);
      }
    }
    for (Node* node : needless) {
      node->output()->replaceAllUsesWith(node->input(0));
      node->destroy();
    }
  }

 private:
  // What decides the layout that stock gives a value.
  struct Source {
    Value* value = nullptr;
    Value* leader = nullptr;
    std::vector<Value*> weights = {};  // whose layouts are known only when the graph runs
  };

  void restore(Value* value) {
    Node* node = value->node();
    Graph* graph = node->owningGraph();
    const bool is_there = node->kind() == kLayoutNode;
    const torch::jit::WithInsertPoint here(is_there ? node : node->next());
    const auto or_none = [&](Value* v) {
      return v ? current(v) : graph->insertConstant(c10::IValue());
    };
    const Source& source = sources_.at(value);
    Value* decider = or_none(source.value);
    if (!source.weights.empty()) {
      Node* list = graph->insertNode(graph->createList(c10::TensorType::get(), source.weights));
      decider = graph->insert(c10::Symbol::fromQualString("intel_ext::_layout_source"),
                              {decider, list->output()});
    }
    if (is_there) {
      node->replaceInput(1, decider);
      node->replaceInput(2, or_none(source.leader));
      return;
    }
    Value* matched = graph->insert(kLayoutNode, {value, decider, or_none(source.leader)});
    value->replaceAllUsesAfterNodeWith(matched->node(), matched);
    replaced_[value] = matched;
  }

  static bool is_convolution(Node* node) { return node->kind() == kConvolutionNode; }

  // Stock's layout for these depends on its backend, which only the op can tell, from its input.
  static bool is_volume(const Group& group) { return group.rank == 5; }

  Value* current(Value* value) const {
    return replaced_.contains(value) ? replaced_.at(value) : value;
  }

  Value* origin(Value* value) const {
    value = unprofiled(value);
    return origins_.contains(value) ? origins_.at(value) : value;
  }

  bool is_private(Value* value) const {
    return sources_.contains(origin(value)) && !restored_.contains(origin(value));
  }

  void add(Value* value, const Source& source) {
    sources_[value] = source;
    order_.push_back(value);
    drop_profiles(value);
  }

  Source source_of(Value* value) const {
    if (value->mustBeNone()) return {};
    return is_private(value) ? sources_.at(origin(value)) : Source{value};
  }

  void visit_group(const Group& group) {
    if (group.is_traced) return;
    Node* node = group.node;
    Value* input = node->input(0);
    Value* leader = group.leader.empty() ? nullptr : node->namedInput(group.leader);
    Source source;
    if (is_convolution(node) && group.rank > 3) {
      source = source_of(input);
      if (!group.weight.defined()) {
        source.weights.push_back(node->input(1));
      } else if (ops::looks_channels_last(group.weight)) {
        source = {node->input(1)};
      }
    }
    if (leader && is_private(leader) && is_convolution(node)) {
      add(node->output(), sources_.at(origin(leader)));
    } else if (leader) {
      add(node->output(), {source.value, leader, source.weights});
      restored_.insert(node->output());
    } else if (is_convolution(node) && context_.options.channels_last && !is_volume(group)) {
      add(node->output(), source);
    }
  }

  void visit_layout(Node* node) {
    Value* leader = node->input(2);
    Source source = source_of(is_private(leader) ? leader : node->input(1));
    if (!leader->mustBeNone() && !is_private(leader)) source.leader = leader;
    if (source.leader || !context_.options.channels_last) restored_.insert(node->output());
    add(node->output(), source);
  }

  void visit_other(Node* node) {
    if (node->kind() == kLayoutNode) return visit_layout(node);
    const auto inputs = node->inputs();
    const auto first = std::ranges::find_if(inputs, [&](Value* v) { return is_private(v); });
    if (!follows_layout(node)) return;
    if (aliases(node)) {
      origins_[node->output()] = origin(node->input(0));
      if (is_private(node->output())) drop_profiles(node->output());
    } else if (first != inputs.end() && is_blind(node, *first)) {
      // A gate has no say in the layout of its product.
      const auto leads = [&](Value* v) { return is_private(v) && !is_pooled(v); };
      const auto leader = std::ranges::find_if(inputs, leads);
      add(node->output(), Source(sources_.at(origin(leader == inputs.end() ? *first : *leader))));
    }
  }

  // Whether stock would give both the same layout, as far as that is known.
  bool have_one_layout(Value* first, Value* second) const {
    const auto is_channels_last = [](Value* source) {
      const auto known = source ? torch::jit::toIValue(source) : std::nullopt;
      return known && known->isTensor() && ops::is_strided(known->toTensor()) &&
             ops::looks_channels_last(known->toTensor());
    };
    Value *a = source_of(first).value, *b = source_of(second).value;
    return a == b || (is_channels_last(a) && is_channels_last(b));
  }

  // Whether `value`'s layout leaves no trace in `node` that the analysis does not follow.
  bool is_blind(Node* node, Value* value) const {
    if (is_one_of(aten_name(node), {"size", "dim"})) return true;
    if (node->owningBlock() != block_) return false;
    if (node->kind() == kLayoutNode) return true;
    if (groups_.contains(node)) {
      if (groups_.at(node)->is_traced && is_convolution(node) &&
          is_false(node->namedInput("channels_last"))) {
        return false;
      }
      if (is_volume(*groups_.at(node)) && value == node->input(0)) return false;
      return is_convolution(node) || std::ranges::count(node->inputs().slice(1), value) == 0;
    }
    if (is_one_of(stock_name(node), {"mean", "layer_norm"})) return true;
    // A `cat` is channels-last only if all its pieces are.
    const auto is_alike = [&](Value* piece) { return have_one_layout(value, piece); };
    if (node->kind() == c10::prim::ListConstruct && !std::ranges::all_of(node->inputs(), is_alike))
      return false;
    return follows_layout(node) &&
           (aliases(node) || std::ranges::all_of(node->inputs(), [&](Value* v) {
              return !v->type()->cast<c10::TensorType>() || is_private(v) || is_stored(v);
            }));
  }

  bool expose() {
    sources_.clear();
    order_.clear();
    for (Node* node : block_->nodes()) {
      groups_.contains(node) ? visit_group(*groups_.at(node)) : visit_other(node);
    }
    std::unordered_set<Value*> exposed;
    for (Node* node : block_->nodes()) {
      for (Value* value : node->outputs()) {
        if (!is_private(value)) continue;
        for (const auto& use : value->uses()) {
          if (!is_blind(use.user, value)) exposed.insert(origin(value));
        }
      }
    }
    // A list is restored through its items.
    for (Value* value : exposed) {
      if (value->node()->kind() != c10::prim::ListConstruct) {
        restored_.insert(value);
        continue;
      }
      for (Value* item : value->node()->inputs()) restored_.insert(origin(item));
    }
    return !exposed.empty();
  }

  Block* block_;
  const Context& context_;
  std::unordered_map<Node*, const Group*> groups_;
  std::unordered_map<Value*, Value*> origins_;  // of values that are another's tensor
  std::unordered_map<Value*, Source> sources_;  // of values that are private when they are made
  std::vector<Value*> order_;                   // the same values
  std::unordered_set<Value*> restored_;
  std::unordered_map<Value*, Value*> replaced_;
};

// The first weight that is channels-last, or else `source`. No archive holds this op.
at::Tensor layout_source(const std::optional<at::Tensor>& source, at::TensorList weights) {
  TORCH_CHECK(!weights.empty(), "intel_ext::_layout_source: expected a weight");
  for (const at::Tensor& weight : weights) {
    if (ops::is_strided(weight) && ops::looks_channels_last(weight)) return weight;
  }
  return ops::given(source) ? *source : weights[0];
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(intel_ext, m) {
  m.def("_layout_source(Tensor? source, Tensor[] weights) -> Tensor", layout_source);
}

void choose_layouts(Block* block, const std::vector<Group>& groups, const Context& context) {
  Analysis(block, groups, context).apply();
}

}  // namespace intel_ext::jit
