// Makes one node, which owns a program, of each straight run of nodes that has an op of ours.
//
// This happens in the executor's private graph, so what is saved never holds such a node.

#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/passes/pass_manager.h>
#include <torch/csrc/jit/runtime/custom_operator.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include "jit/rewrites.h"
#include "overrides/overrides.h"
#include "program/builder.h"
#include "program/stock_ops.h"

namespace intel_ext::jit {
namespace {

using program::Register;
using program::Registers;

c10::Symbol program_symbol() { return c10::Symbol::fromQualString("intel_ext::program"); }

// A program would decline any other on every call.
bool can_be_stamped(const c10::TypePtr& type) {
  using enum c10::TypeKind;
  const c10::TypeKind kind = type->kind();
  if (kind == ListType || kind == OptionalType) return can_be_stamped(type->containedType(0));
  return kind == TensorType || kind == NoneType || kind == BoolType || kind == DeviceObjType ||
         type->isSubtypeOf(*c10::NumberType::get());
}

// Hands TorchScript's nodes to a builder.
struct Translation {
  Register register_of(Value* value) {
    if (const auto found = registers.find(value); found != registers.end()) return found->second;
    const auto constant = torch::jit::toIValue(value);
    return registers[value] = constant ? builder.literal(*constant) : builder.input();
  }

  bool take(Node* node) {
    const c10::Symbol kind = node->kind();
    const bool is_list = kind == c10::prim::ListConstruct || kind == c10::prim::ListUnpack;
    if (!node->blocks().empty() || node->hasSideEffects() || !(is_list || node->maybeOperator()))
      return false;
    const auto is_plain = [](Value* value) {
      return value->node()->kind() == c10::prim::Constant || can_be_stamped(value->type());
    };
    if (!std::ranges::all_of(node->inputs(), is_plain) ||
        !std::ranges::all_of(node->outputs(), is_plain))
      return false;
    Registers operands;
    for (Value* input : node->inputs()) operands.push_back(register_of(input));
    const size_t count = node->outputs().size();
    const std::optional<program::Op> op =
        !is_list ? program::describe(node->getOperator(), builder.literals(operands), node)
        : kind == c10::prim::ListUnpack
            ? program::unpack_list(count)
            : program::pack_list(node->output()->type()->containedType(0));
    const auto results = op ? builder.add(*op, operands, count) : std::nullopt;
    for (size_t i = 0; results && i < count; ++i) registers[node->output(i)] = (*results)[i];
    return results.has_value();
  }

  program::Builder builder;
  std::unordered_map<Value*, Register> registers;
};

// The run's other inputs are the new node's.
void wrap(const std::vector<Node*>& run, bool has_overrides) {
  Graph& outer = *run[0]->owningGraph();
  const auto inner = std::make_shared<Graph>();
  Node* wrapper = outer.create(program_symbol(), 0)->insertAfter(run.back());
  wrapper->g_(c10::attr::Subgraph, inner)->i_(c10::attr::value, has_overrides);
  std::unordered_map<Value*, Value*> copies;
  const auto copy_of = [&](Value* value) {
    Value*& copy = copies[value];
    if (!copy && value->node()->kind() == c10::prim::Constant) {
      copy = inner->insertNode(inner->createClone(value->node(), nullptr))->output();
    } else if (!copy) {
      wrapper->addInput(value);
      copy = inner->addInput()->copyMetadata(value);
    }
    return copy;
  };
  for (Node* node : run) {
    Node* copy = inner->insertNode(inner->createClone(node, copy_of));
    for (size_t i = 0; i < node->outputs().size(); ++i) copies[node->output(i)] = copy->output(i);
  }
  for (auto node = run.rbegin(); node != run.rend(); ++node) {
    for (Value* value : (*node)->outputs()) {
      if (!value->hasUses()) continue;
      inner->registerOutput(copies.at(value));
      value->replaceAllUsesWith(wrapper->addOutput()->setType(value->type()));
    }
    (*node)->destroy();
  }
}

void make_programs(Block* block) {
  std::vector<Node*> run;
  Translation trial;
  const auto end_run = [&] {
    // The pass leaves a stock op that has a namesake only where the overrides were turned off.
    if (trial.builder.work() > 1 && std::ranges::any_of(run, is_our_op))
      wrap(run, std::ranges::none_of(run, has_namesake));
    run.clear();
    trial = {};
  };
  // What constants and attributes are does not change within a run, so they may stay ahead of it.
  for (Node* node : std::vector<Node*>(block->nodes().begin(), block->nodes().end())) {
    if (node->kind() == c10::prim::Constant || node->kind() == c10::prim::GetAttr) continue;
    if (trial.take(node)) {
      run.push_back(node);
      continue;
    }
    end_run();
    for (Block* inner : node->blocks()) make_programs(inner);
  }
  end_run();
}

void drop_all_profiles(Block* block) {
  for (auto node = block->nodes().begin(); node != block->nodes().end(); ++node) {
    for (Block* inner : node->blocks()) drop_all_profiles(inner);
    if (node->kind() != c10::prim::profile || node->outputs().size() != 1) continue;
    node->output()->replaceAllUsesWith(node->input());
    node.destroyCurrent();
  }
}

// Where the program declines, the interpreter runs the nodes that it stands for.
torch::jit::Operation make_operation(const Node* wrapper) {
  const std::shared_ptr<Graph> graph = wrapper->g(c10::attr::Subgraph);
  Translation translation;
  for (Value* input : graph->inputs()) translation.register_of(input);
  for (Node* node : graph->nodes()) {
    if (node->kind() == c10::prim::Constant) continue;
    TORCH_INTERNAL_ASSERT(translation.take(node));
  }
  Registers outputs;
  for (Value* output : graph->outputs()) outputs.push_back(translation.register_of(output));

  return [program = std::move(translation.builder).finish(outputs, /*in_script=*/true),
          code = torch::jit::Code(graph, "intel_ext"), count = graph->inputs().size(),
          has_overrides = wrapper->i(c10::attr::value)](torch::jit::Stack& stack) {
    std::optional<torch::jit::Stack> results;
    {
      const int earlier =
          overrides::set_live(has_overrides ? overrides::kStockOps | overrides::kRecurrent : 0);
      const auto restore = c10::make_scope_exit([&] { overrides::set_live(earlier); });
      results = program->run(torch::jit::last(stack, count));
    }
    if (!results) return torch::jit::InterpreterState(code).run(stack);
    torch::jit::drop(stack, count);
    std::ranges::move(*results, std::back_inserter(stack));
  };
}

const torch::jit::RegisterOperators kProgramOperator(
    {torch::jit::Operator(program_symbol(), make_operation, c10::AliasAnalysisKind::CONSERVATIVE)});

[[maybe_unused]] const auto programs_are_registered =
    torch::jit::registerPostPass([](std::shared_ptr<Graph>& graph) {
      if (std::ranges::none_of(all_nodes(graph->block()), is_our_op)) return;
      drop_all_profiles(graph->block());
      make_programs(graph->block());
    });

}  // namespace
}  // namespace intel_ext::jit
