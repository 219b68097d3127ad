// Linear layers that run as one stage: q, k and v, or a gated MLP's first two.
#pragma once

#include "cpu/kernels.h"

namespace intel_ext::cpu {

inline constexpr int64_t kMostInStage = 3;

// They have one input, and weights of one dtype. Only a float layer that is alone may use integers.
template <class Layer>
struct StageOf {
  int64_t count;
  const Layer* layers;
  const Epilogue* epilogues;
  // An epilogue reads an earlier layer's result. All then have as many outputs.
  bool is_chained = false;
};
using Stage = StageOf<Linear>;

}  // namespace intel_ext::cpu
