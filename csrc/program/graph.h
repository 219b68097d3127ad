// What a program is made of: a straight list of nodes over registers, with no shapes in it.
#pragma once

#include "ops/table.h"

namespace intel_ext::program {

using c10::IValue;
using ops::Stack;

using Register = int32_t;
using Registers = std::vector<Register>;

// What an op does with its operands' memory.
enum class Kind {
  compute,  // its results are new
  alias,    // they may be new, or any operand's
  write,    // writes to its first operand, and returns it
  view,     // returns its first operand's elements, where they lie or else in a copy
  regroup,  // makes a list, or takes one apart
  size,     // reads no element, and returns no tensor
};

struct Op {
  std::string name;  // with its overload
  Kind kind;
  // `emit` is tried first. Where it declines and there is no twin, the program does too.
  ops::Emit emit = nullptr;
  std::function<void(Stack&)> twin = nullptr;
  bool is_override = false;  // `emit` stands for a stock op, and only where the overrides are live
};

struct Node {
  Op op;
  Registers operands;
  Registers results;
  // A rewrite's node stands ahead of those that it replaces, which run if it declines.
  int32_t replaces = 0;
  int64_t label = -1;  // by which the host knows what it was made from
};

struct Graph {
  Register new_register(std::optional<IValue> literal = {}) {
    literals.push_back(std::move(literal));
    return literals.size() - 1;
  }

  std::vector<Node> nodes;
  std::vector<std::optional<IValue>> literals;  // of each register
  Registers inputs;
  Registers outputs;
};

}  // namespace intel_ext::program
