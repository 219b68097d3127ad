// Finds what several nodes compute together, for the tracer's graphs and TorchScript's alike.
#pragma once

#include "program/graph.h"

namespace intel_ext::program {

void rewrite(Graph& graph);

// Only what has a row `with_gradient`.
Graph rewritten_for_gradients(Graph graph);

}  // namespace intel_ext::program
