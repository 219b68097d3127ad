// Which nodes treat each token by itself, and where the tokens then lie.
#pragma once

#include <map>

#include "program/match.h"

namespace intel_ext::program {

struct TokenAxes {
  int64_t batch, token, rank;
  bool operator==(const TokenAxes&) const = default;
};

// Of tensors, and of the tensors in lists.
using AxesByRegister = std::map<Register, TokenAxes>;

struct TokenWise {
  TokenAxes axes;                // of the results
  std::vector<size_t> operands;  // those that hold a row for each token, or broadcast to that
};

inline constexpr size_t kAttentionMask = 3;
bool is_attention(const Node& node);
bool is_reshape(const Node& node);
bool is_linear_layer(const Node& node);

// Nothing if the node may mix tokens. Attention counts, since it can be told where each sequence
// is.
std::optional<TokenWise> token_wise(const Editor& editor, const Node& node,
                                    const AxesByRegister& known);

// Whether it reads only each sequence's first token, of its first operand.
bool takes_first_token(const Editor& editor, const Node& node, TokenAxes axes);

// Whether its result is its first operand, whole and in the same order.
bool passes_on(const Editor& editor, const Node& node);

bool sums_tokens(const Editor& editor, const Node& node, TokenAxes axes);

}  // namespace intel_ext::program
