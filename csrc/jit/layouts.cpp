// A value is private while its layout may differ from stock's. If anything that might read strides
// can reach it, intel_ext::match_layout gives it stock's layout right where it is made, so that all
// its readers and writers still share one tensor.

#include <unordered_map>
#include <unordered_set>

#include "jit/rewrites.h"
#include "ops/activations.h"
#include "ops/checks.h"

namespace intel_ext::jit {
namespace {

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

bool is_false(Value* value) { return torch::jit::constant_as<bool>(value) == false; }

// Whether the result is, or may be, the first input itself.
bool aliases(Node* node) {
  return is_in_place(node) ||
         is_one_of(aten_name(node), {"dropout", "_autocast_to_reduced_precision",
                                     "_autocast_to_full_precision", "to"});
}

// Whether the node takes any layout, and its result has the same.
bool follows_layout(Node* node) {
  const std::string_view name = aten_name(node);
  if (node->kind() == c10::prim::ListConstruct) {
    return std::ranges::all_of(node->output()->uses(),
                               [](const auto& use) { return aten_name(use.user) == "cat"; });
  }
  if (name.empty() || node->outputs().size() != 1 || !node->maybeSchema()) return false;
  if (node->schema().is_mutable() && !is_in_place(node)) return false;
  if (name == "dropout") return is_false(node->input(2));
  if (name == "batch_norm") return is_false(node->namedInput("training"));
  if (name == "to") return node->inputs().back()->mustBeNone();  // its memory format
  return std::ranges::count(ops::activations(), name, &ops::Activation::name) > 0 ||
         is_one_of(name, {"add", "sub", "mul", "div", "cat", "max_pool2d", "avg_pool2d",
                          "adaptive_avg_pool2d", "upsample_nearest2d", "upsample_bilinear2d",
                          "_autocast_to_reduced_precision", "_autocast_to_full_precision"});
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
    for (Value* value : order_) {
      Node* node = value->node();
      const torch::jit::WithInsertPoint before(node);
      if (groups_.contains(node) && is_convolution(node) && context_.options.channels_last) {
        node->replaceInput(*node->schema().argumentIndexWithName("channels_last"),
                           graph->insertConstant(true));
      }
    }
    for (Value* value : order_) {
      const Source& source = sources_.at(value);
      if (!restored_.contains(value)) continue;
      Node* node = value->node();
      const torch::jit::WithInsertPoint after(node->next());
      const auto or_none = [&](Value* v) {
        return v ? current(v) : graph->insertConstant(c10::IValue());
      };
      Value* matched = graph->insert(c10::Symbol::fromQualString("intel_ext::match_layout"),
                                     {value, or_none(source.value), or_none(source.leader)});
      value->replaceAllUsesAfterNodeWith(matched->node(), matched);
      replaced_[value] = matched;
    }
  }

 private:
  // What decides the layout that stock gives a value.
  struct Source {
    Value* value = nullptr;
    Value* leader = nullptr;
  };

  static bool is_convolution(Node* node) {
    return node->kind().toUnqualString() == std::string_view("convolution");
  }

  // Stock's layout for these depends on its backend, which only the op can tell, from its input.
  static bool is_volume(const Group& group) { return group.weight.dim() == 5; }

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

  void visit_group(const Group& group) {
    Node* node = group.node;
    Value* input = node->input(0);
    Value* leader = group.leader.empty() ? nullptr : node->namedInput(group.leader);
    Source source;
    if (is_convolution(node) && group.weight.dim() > 3) {
      source = is_private(input) ? sources_.at(origin(input)) : Source{input};
      if (ops::looks_channels_last(group.weight)) source.value = node->input(1);
    }
    if (leader && is_private(leader) && is_convolution(node)) {
      add(node->output(), sources_.at(origin(leader)));
    } else if (leader) {
      add(node->output(), {source.value, leader});
      restored_.insert(node->output());
    } else if (is_convolution(node) && context_.options.channels_last && !is_volume(group)) {
      add(node->output(), source);
    }
  }

  void visit_other(Node* node) {
    const auto inputs = node->inputs();
    const auto first = std::ranges::find_if(inputs, [&](Value* v) { return is_private(v); });
    if (!follows_layout(node)) return;
    if (aliases(node)) {
      origins_[node->output()] = origin(node->input(0));
      if (is_private(node->output())) drop_profiles(node->output());
    } else if (first != inputs.end() && is_blind(node, *first)) {
      add(node->output(), Source(sources_.at(origin(*first))));
    }
  }

  // Whether `value`'s layout leaves no trace in `node` that the analysis does not follow.
  bool is_blind(Node* node, Value* value) const {
    if (node->owningBlock() != block_) return false;
    if (groups_.contains(node)) {
      if (is_volume(*groups_.at(node)) && value == node->input(0)) return false;
      return is_convolution(node) || std::ranges::count(node->inputs().slice(1), value) == 0;
    }
    if (is_one_of(aten_name(node), {"size", "dim", "mean", "layer_norm"})) return true;
    return follows_layout(node) &&
           (aliases(node) || std::ranges::all_of(node->inputs(), [&](Value* v) {
              return !v->type()->cast<c10::TensorType>() || is_private(v) ||
                     known_value(v, context_);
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

}  // namespace

void choose_layouts(Block* block, const std::vector<Group>& groups, const Context& context) {
  Analysis(block, groups, context).apply();
}

}  // namespace intel_ext::jit
