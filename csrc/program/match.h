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

  // Gathers `members` at the place of the last, behind `node`, which stands for them.
  void replace(std::vector<int32_t> members, Node node);
  void insert(int32_t place, Node node);

  Graph& graph;
  std::vector<int32_t> maker;  // -1 for an input or a literal
  std::vector<int32_t> reads;  // as an operand or an output
  std::vector<bool> is_taken;  // by node: a rewrite made it, or stands for it

 private:
  void index();
  // `r`, and the earlier registers whose memory it may share.
  std::set<Register> origins(Register r) const;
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

  Editor& editor;

 private:
  std::vector<int32_t> members_;
};

bool is_named(const Node& node, std::initializer_list<std::string_view> names);

}  // namespace intel_ext::program
