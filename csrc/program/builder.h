// Collects the nodes of one program, for as long as they leave the outside world unchanged.
#pragma once

#include "program/program.h"

namespace intel_ext::program {

class INTEL_EXT_API Builder {
 public:
  Register input();
  Register literal(IValue value);
  std::vector<std::optional<IValue>> literals(const Registers& operands) const;

  // The node's results. Nothing if it would write to a tensor that the program did not make.
  std::optional<Registers> add(Op op, Registers operands, size_t results);

  void set_label(int64_t label) { label_ = label; }  // for the nodes from now on

  // Going back forgets the nodes, inputs and literals since.
  using Mark = std::array<size_t, 3>;
  Mark mark() const { return {graph_.nodes.size(), graph_.inputs.size(), is_outside_.size()}; }
  void go_back(Mark mark);

  // Of the nodes that do more than ask about sizes or make lists.
  int64_t work() const;

  // `zeroes_padding` is as in packing.h.
  std::shared_ptr<Program> finish(Registers outputs, bool in_script,
                                  bool zeroes_padding = false) &&;

 private:
  Register new_register(bool is_outside, std::optional<IValue> literal = {});

  Graph graph_;
  int64_t label_ = -1;
  std::vector<bool> is_outside_;  // of each register: it may share the caller's memory
};

}  // namespace intel_ext::program
