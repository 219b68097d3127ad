#include "program/builder.h"

#include "program/packing.h"
#include "program/rewrites.h"

namespace intel_ext::program {

Register Builder::new_register(bool is_outside, std::optional<IValue> literal) {
  is_outside_.push_back(is_outside);
  return graph_.new_register(std::move(literal));
}

Register Builder::input() { return graph_.inputs.emplace_back(new_register(true)); }

Register Builder::literal(IValue value) {
  const bool is_outside = holds_tensor(value);
  return new_register(is_outside, std::move(value));
}

std::vector<std::optional<IValue>> Builder::literals(const Registers& operands) const {
  std::vector<std::optional<IValue>> found;
  for (const Register operand : operands) found.push_back(graph_.literals.at(operand));
  return found;
}

std::optional<Registers> Builder::add(Op op, Registers operands, size_t results) {
  if (op.kind == Kind::write && is_outside_.at(operands.at(0))) return {};
  Node node = {std::move(op), std::move(operands), {}, 0, label_};
  const bool is_outside =
      std::ranges::any_of(shared_operands(node), [&](Register r) { return is_outside_.at(r); });
  while (node.results.size() < results) node.results.push_back(new_register(is_outside));
  return graph_.nodes.emplace_back(std::move(node)).results;
}

void Builder::go_back(Mark mark) {
  const auto [nodes, inputs, registers] = mark;
  graph_.nodes.erase(graph_.nodes.begin() + nodes, graph_.nodes.end());
  graph_.inputs.resize(inputs);
  graph_.literals.resize(registers);
  is_outside_.resize(registers);
}

int64_t Builder::work() const {
  return std::ranges::count_if(graph_.nodes, [](const Node& node) {
    return node.op.kind != Kind::size && node.op.kind != Kind::regroup;
  });
}

std::shared_ptr<Program> Builder::finish(Registers outputs, bool in_script,
                                         bool zeroes_padding) && {
  graph_.outputs = std::move(outputs);
  std::unique_ptr<Program> packed;
  if (std::optional<Graph> graph = with_packed_tokens(graph_, zeroes_padding)) {
    rewrite(*graph);
    packed = std::make_unique<Program>(*std::move(graph), in_script);
  }
  // TorchScript's interpreter has no Python between ops either.
  auto dispatched = in_script ? nullptr : std::make_unique<Dispatched>(graph_);
  rewrite(graph_);
  return std::make_shared<Program>(std::move(graph_), in_script, std::move(packed),
                                   std::move(dispatched));
}

}  // namespace intel_ext::program
