// One direction of one layer of an LSTM or a GRU, over sequences that are packed step by step.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <vector>

namespace intel_ext::ops::recurrent {

struct Direction {
  std::vector<int64_t> batch_sizes;  // of each step; none is larger than an earlier one
  bool reverse;
  at::ScalarType compute;  // of the products
  at::ScalarType result;
};

// The input is [rows, inputs], and the states [batch, features]. All are plain. Biases may be
// undefined, and a GRU's cell is.
enum Operand {
  kInput,
  kInputWeight,
  kHiddenWeight,
  kInputBias,
  kHiddenBias,
  kHidden,
  kCell,
  kOperands
};
using Tensors = std::array<at::Tensor, kOperands>;

struct Results {
  at::Tensor out, hidden, cell;
};

// As in `cpu::RecurrentStep`, with a row for each of the input's.
struct History {
  at::Tensor gates, hidden, second;
};

// With a gradient, if one is needed.
Results run(const Direction& direction, const Tensors& operands);

// `history` may be null.
Results forward_pass(const Direction& direction, const Tensors& operands, History* history);

// Any of `gradients` may be undefined.
Tensors backward_pass(const Direction& direction, const Tensors& operands, const History& history,
                      const Results& gradients, const std::array<bool, kOperands>& wanted);

}  // namespace intel_ext::ops::recurrent
