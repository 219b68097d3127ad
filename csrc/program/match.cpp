#include "program/match.h"

#include "program/lifetimes.h"
#include "program/stamp.h"

namespace intel_ext::program {

bool is_named(const Node& node, std::initializer_list<std::string_view> names) {
  const std::string_view own = node.op.name;
  return std::ranges::count(names, own) || std::ranges::count(names, own.substr(0, own.find('.')));
}

bool is_plain_sum(const Editor& editor, const Registers* operands) {
  return operands && operands->size() == 3 && editor.number((*operands)[2]) == 1.0;
}

void Editor::index() {
  maker.assign(graph.literals.size(), -1);
  reads.assign(graph.literals.size(), 0);
  questions_ = reads;
  is_taken.assign(graph.nodes.size(), false);
  for (int32_t i = 0; i < std::ssize(graph.nodes); ++i) {
    const Node& node = graph.nodes[i];
    if (node.replaces) std::fill_n(is_taken.begin() + i, 1 + node.replaces, true);
    for (const Register r : node.results) maker[r] = i;
    for (const Register r : node.operands) {
      ++reads[r];
      questions_[r] += node.op.kind == Kind::size;
    }
  }
  for (const Register r : graph.outputs) ++reads[r];
}

std::optional<double> Editor::number(Register r) const {
  const IValue* value = literal(r);
  if (value && (value->isInt() || value->isDouble())) return value->toScalar().toDouble();
  if (!value || !is_traced_number(*value)) return {};
  return value->toTensor().item<double>();
}

bool Editor::is_int(Register r, std::initializer_list<int64_t> choices) const {
  return literal(r) && literal(r)->isInt() && std::ranges::count(choices, literal(r)->toInt());
}

std::set<Register> Editor::origins(Register r) const {
  std::set<Register> found = {r};
  for (Registers pending = {r}; !pending.empty();) {
    const Register next = pending.back();
    pending.pop_back();
    if (next >= std::ssize(maker) || maker[next] < 0) continue;
    for (const Register source : shared_operands(graph.nodes[maker[next]])) {
      if (found.insert(source).second) pending.push_back(source);
    }
  }
  return found;
}

bool Editor::may_be_written(Register r, int32_t first, int32_t last) const {
  for (int32_t i = first + 1; i < last; ++i) {
    if (graph.nodes[i].op.kind != Kind::write) continue;
    const std::set<Register> written = origins(graph.nodes[i].operands[0]);
    if (std::ranges::any_of(origins(r), [&](Register o) { return written.contains(o); }))
      return true;
  }
  return false;
}

bool Editor::can_move_up(int32_t node, int32_t place, const std::vector<int32_t>& others) const {
  return std::ranges::all_of(graph.nodes[node].operands, [&](Register r) {
    const bool is_there =
        graph.literals[r] || maker[r] < place || std::ranges::count(others, maker[r]);
    return is_there && !may_be_written(r, place, node);
  });
}

void Editor::replace(std::vector<int32_t> members, Node node, bool at_first) {
  std::ranges::sort(members);
  node.replaces = members.size();
  std::vector<Node> gathered = {std::move(node)};
  for (const int32_t member : members) gathered.push_back(std::move(graph.nodes[member]));
  for (auto member = members.rbegin(); member != members.rend(); ++member)
    graph.nodes.erase(graph.nodes.begin() + *member);
  graph.nodes.insert(
      graph.nodes.begin() + (at_first ? members[0] : members.back() + 1 - members.size()),
      std::move_iterator(gathered.begin()), std::move_iterator(gathered.end()));
  index();
}

void Editor::insert(int32_t place, Node node) {
  graph.nodes.insert(graph.nodes.begin() + place, std::move(node));
  index();
}

void Editor::put_off(const std::vector<int32_t>& nodes, int32_t place) {
  const auto at = [&](int32_t i) { return graph.nodes.begin() + i; };
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node, --place)
    std::rotate(at(*node), at(*node + 1), at(place + 1));
  index();
}

const Registers* Match::take(Register r, std::initializer_list<std::string_view> names) {
  const int32_t maker = editor.maker[r];
  if (maker < 0 || editor.is_taken[maker] || !is_named(editor.graph.nodes[maker], names))
    return nullptr;
  if (!std::ranges::count(members_, maker)) members_.push_back(maker);
  return &editor.graph.nodes[maker].operands;
}

bool Match::stands_alone(const Registers& operands, const Registers& unmade) const {
  const std::vector<Node>& nodes = editor.graph.nodes;
  for (const int32_t member : c10::ArrayRef(members_).slice(1)) {
    for (const Register r : nodes[member].results) {
      int64_t reads = 0;
      for (const int32_t reader : members_) reads += std::ranges::count(nodes[reader].operands, r);
      const int32_t all = std::ranges::count(unmade, r) ? editor.element_reads(r) : editor.reads[r];
      if (reads != all || std::ranges::count(operands, r)) return false;
    }
  }
  for (const int32_t member : members_) {
    const auto is_written = [&](Register r) {
      return editor.may_be_written(r, member, members_[0]);
    };
    if (std::ranges::any_of(nodes[member].operands, is_written)) return false;
  }
  return true;
}

bool Match::replace_norm(const std::string& name, const std::string& with_sum, Registers operands) {
  if (!stands_alone(operands)) return false;
  Match wider = *this;
  const Registers* sum = wider.take(operands[0], {"aten::add.Tensor"});
  const int32_t place = editor.maker[operands[0]];
  const auto can_move_up = [&](int32_t member) {
    return editor.can_move_up(member, place, wider.members_);
  };
  if (!is_plain_sum(editor, sum) || std::ranges::count(operands, operands[0]) > 1 ||
      !std::ranges::all_of(members_, can_move_up))
    return !name.empty() && replace(name, std::move(operands));
  const Registers results = {operands[0], last().results[0]};
  operands[0] = (*sum)[1];
  operands.insert(operands.begin(), (*sum)[0]);
  const Op op = {with_sum, Kind::compute, ops::find_row(with_sum), nullptr, /*is_override=*/true};
  editor.replace(wider.members_, {op, operands, results}, /*at_first=*/true);
  return true;
}

bool Match::replace_with_stand_ins(const std::string& name, Registers operands,
                                   const Registers& unmade) {
  if (!stands_alone(operands, unmade)) return false;
  // The questions, and those about their answers, must wait for the stand-ins.
  std::set<Register> awaited(unmade.begin(), unmade.end()), answers;
  std::vector<int32_t> questions;
  for (int32_t i = std::ranges::min(members_); i <= members_[0]; ++i) {
    const Node& node = editor.graph.nodes[i];
    const bool is_member = std::ranges::count(members_, i);
    const auto waits = [&](Register r) {
      return answers.contains(r) || (!is_member && awaited.contains(r));
    };
    if (std::ranges::none_of(node.operands, waits)) continue;
    if (is_member || node.op.kind != Kind::size || editor.is_taken[i]) return false;
    questions.push_back(i);
    answers.insert(node.results.begin(), node.results.end());
  }
  Node node = {{name, Kind::compute, ops::find_row(name), nullptr, last().op.is_override},
               std::move(operands),
               last().results};
  node.results.insert(node.results.end(), unmade.begin(), unmade.end());
  editor.put_off(questions, members_[0]);
  for (int32_t& member : members_)
    member -= std::ranges::lower_bound(questions, member) - questions.begin();
  editor.replace(members_, std::move(node));
  return true;
}

bool Match::replace(const std::string& name, Registers operands, ops::Emit emit) {
  if (!stands_alone(operands)) return false;
  Op op = {name, Kind::compute, emit ? std::move(emit) : ops::find_row(name)};
  TORCH_INTERNAL_ASSERT(op.emit, "no row for ", name);
  op.is_override = last().op.is_override;
  editor.replace(members_, {std::move(op), std::move(operands), last().results});
  return true;
}

}  // namespace intel_ext::program
