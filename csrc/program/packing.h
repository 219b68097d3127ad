// A second form of a transformer's graph, which leaves out the tokens that nothing needs.
#pragma once

#include "program/graph.h"

namespace intel_ext::program {

// It has the same inputs and outputs, and gives up on operands that it does not cover. Nothing if
// there is no such form. With `zeroes_padding`, outputs may have zeros for the rows of padded
// tokens.
std::optional<Graph> with_packed_tokens(Graph graph, bool zeroes_padding);

}  // namespace intel_ext::program
