// One attempt to match a pattern, from its last node towards its operands.
#pragma once

#include <set>

#include "program/graph.h"

namespace intel_ext::program {

// A graph, and who makes and who reads each register.
class Editor {
 public:
  explicit Editor(Graph& graph) : graph(graph) { index(); }

  const IValue* literal(Register r) const {
    return graph.literals[r] ? &*graph.literals[r] : nullptr;
  }
  // Of a literal number, or of the tensor that a trace makes of one.
  std::optional<double> number(Register r) const;
  bool is_none(Register r) const { return literal(r) && literal(r)->isNone(); }
  bool is_int(Register r, std::initializer_list<int64_t> choices) const;

  // Whether a node strictly between these two may write to the elements of `r`.
  bool may_be_written(Register r, int32_t first, int32_t last) const;

  // Whether the node would do the same at the earlier `place`, where `others` are too.
  bool can_move_up(int32_t node, int32_t place, const std::vector<int32_t>& others) const;

  // Gathers `members` behind `node`, which stands for them, at the place of the first or the last.
  void replace(std::vector<int32_t> members, Node node, bool at_first = false);
  void insert(int32_t place, Node node);
  // Puts these nodes, which lie ahead of `place`, behind it.
  void put_off(const std::vector<int32_t>& nodes, int32_t place);

  // How often the register's elements may be read.
  int32_t element_reads(Register r) const { return reads[r] - questions_[r]; }

  Graph& graph;
  std::vector<int32_t> maker;  // -1 for an input or a literal
  std::vector<int32_t> reads;  // as an operand or an output
  std::vector<bool> is_taken;  // by node: a rewrite made it, or stands for it

 private:
  void index();
  // `r`, and the earlier registers whose memory it may share.
  std::set<Register> origins(Register r) const;

  std::vector<int32_t> questions_;  // those of the reads that ask only for sizes or strides
};

class Match {
 public:
  Match(Editor& editor, int32_t last) : editor(editor), members_{last} {}

  const Node& last() const { return editor.graph.nodes[members_[0]]; }

  // Takes the node that makes `r`, if it has one of these names, and returns its operands. A name
  // without an overload stands for any.
  const Registers* take(Register r, std::initializer_list<std::string_view> names);

  // Puts the row `name` in place of the nodes, unless others read between them. `emit` stands
  // for a row that the table lacks.
  bool replace(const std::string& name, Registers operands, ops::Emit emit = nullptr);

  // The same, for a row that goes on to return a tensor with the sizes and strides of each of the
  // `unmade`. Others may then ask about those, though not read them.
  bool replace_with_stand_ins(const std::string& name, Registers operands, const Registers& unmade);

  // The same for a norm, whose first operand is its input. If that is a sum, the row `with_sum`
  // makes it too. Otherwise an empty `name` leaves the nodes as they are.
  bool replace_norm(const std::string& name, const std::string& with_sum, Registers operands);

  Editor& editor;

 private:
  bool stands_alone(const Registers& operands, const Registers& unmade = {}) const;

  std::vector<int32_t> members_;
};

bool is_plain_sum(const Editor& editor, const Registers* operands);
bool is_named(const Node& node, std::initializer_list<std::string_view> names);

}  // namespace intel_ext::program
