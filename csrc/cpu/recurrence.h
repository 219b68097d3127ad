// What the kernel of a recurrent layer computes.
#pragma once

#include "cpu/kernels.h"

namespace intel_ext::cpu {

// The element-wise part of one time step.
struct LstmStep {
  const float* gates;  // [row][input, forget, candidate, output][feature], before their activations
  float* cell;         // [row][feature], which is updated
  MutableRows hidden;
  int64_t rows;
  int64_t features;
};

}  // namespace intel_ext::cpu
