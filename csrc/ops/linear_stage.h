// Several linear layers on one input, with one start of the threads and one staging of that input.
//
// A stage's row takes each layer's operands in turn. In place of a residual there may be the number
// of an earlier layer, for its result.
#pragma once

#include "cpu/quantized.h"
#include "ops/bound_epilogue.h"
#include "ops/table.h"

namespace intel_ext::ops {

inline constexpr const char* kLinearStage = "program::linear_stage";

// The steps of a stage's layers, while it gathers them.
template <class Step>
struct Gathered {
  void add(const Step& layer, const Tail& tail) {
    layers.at(count) = layer;
    tails.at(count++) = tail;
  }

  int64_t count = 0;
  std::array<Step, cpu::kMostInStage> layers = {};
  std::array<Tail, cpu::kMostInStage> tails;
  bool is_chained = false;
};

struct HeldBack : Gathered<cpu::WeightOnlyLinear> {};

// The row for weight-only layers that have these rows of their own.
Emit weight_only_stage(std::vector<Emit> members);

}  // namespace intel_ext::ops
