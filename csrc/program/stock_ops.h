// Which of torch's ops may be nodes, and what each does with memory.
#pragma once

#include "program/graph.h"

namespace torch::jit {
struct Node;
struct Operator;
}  // namespace torch::jit

namespace intel_ext::program {

// Nothing for an op that could not be taken back or run again: one that draws random numbers, keeps
// statistics, or changes what a tensor is. `literals` has those of its operands that are known.
// Some of TorchScript's own ops need their `node`.
std::optional<Op> describe(const torch::jit::Operator& op,
                           c10::ArrayRef<std::optional<IValue>> literals,
                           const torch::jit::Node* node = nullptr);

// The same by name and overload.
INTEL_EXT_API std::optional<Op> describe(const std::string& name,
                                         c10::ArrayRef<std::optional<IValue>> literals);

INTEL_EXT_API Op pack_list(c10::TypePtr element);
INTEL_EXT_API Op unpack_list(size_t count);

}  // namespace intel_ext::program
