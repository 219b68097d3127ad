// Linear layers that run as one stage: q, k and v, or a gated MLP's first two.
#pragma once

#include "cpu/kernels.h"

namespace intel_ext::cpu {

inline constexpr int64_t kMostInStage = 3;

// They have one input, and weights of one dtype. Only a layer that is alone may use integers.
struct Stage {
  int64_t count;
  const Linear* layers;
  const Epilogue* epilogues;
  // An epilogue reads an earlier layer's result. All then have as many outputs.
  bool is_chained = false;
};

}  // namespace intel_ext::cpu
