#include "program/stages.h"

#include "ops/checks.h"
#include "ops/linear_stage.h"
#include "ops/plain_calls.h"
#include "ops/quantized/call.h"

namespace intel_ext::program {
namespace {

bool is_weight_only(const Node& node) {
  const std::string& name = node.op.name;
  return name.starts_with(ops::kQuantizedLinear) &&
         (name.ends_with(".blocks") || name.ends_with(".none"));
}

std::vector<int32_t> stage_from(const Editor& e, int32_t first) {
  const std::vector<Node>& nodes = e.graph.nodes;
  const Node& leader = nodes[first];
  const auto& residuals = is_weight_only(leader) ? ops::kQuantizedResiduals : ops::kLinearResiduals;
  std::vector<int32_t> members = {first};
  for (int32_t i = first + 1; i < std::ssize(nodes) && std::ssize(members) < cpu::kMostInStage;
       ++i) {
    if (e.is_taken[i] || nodes[i].op.name != leader.op.name ||
        nodes[i].operands[0] != leader.operands[0])
      continue;
    // Only a residual may be another's result.
    bool fits = e.can_move_up(i, first, members);
    for (size_t k = 0; k < nodes[i].operands.size(); ++k) {
      fits &= std::ranges::count(residuals, k) ||
              !std::ranges::count(members, e.maker[nodes[i].operands[k]]);
    }
    if (fits) members.push_back(i);
  }
  return members;
}

}  // namespace

void join_linear_layers(Editor& e) {
  const std::vector<Node>& nodes = e.graph.nodes;
  for (int32_t first = 0; first < std::ssize(nodes); ++first) {
    const bool is_quantized = is_weight_only(nodes[first]);
    if (e.is_taken[first] || !(is_quantized || is_named(nodes[first], {ops::kLinear})) ||
        e.reads[nodes[first].operands[0]] < 2)
      continue;
    const std::vector<int32_t> members = stage_from(e, first);
    if (members.size() < 2) continue;
    Node stage = {{ops::kLinearStage, Kind::compute}, {}, {}};
    std::vector<ops::Emit> rows;
    for (const int32_t member : members) {
      for (const Register r : nodes[member].operands) {
        const auto earlier = std::ranges::find(stage.results, r);
        stage.operands.push_back(
            earlier == stage.results.end()
                ? r
                : e.graph.new_register(int64_t{earlier - stage.results.begin()}));
      }
      stage.results.push_back(nodes[member].results[0]);
      rows.push_back(nodes[member].op.emit);
    }
    stage.op.emit = is_quantized ? ops::weight_only_stage(rows) : ops::find_row(ops::kLinearStage);
    e.replace(members, std::move(stage), /*at_first=*/true);
  }
}

}  // namespace intel_ext::program
