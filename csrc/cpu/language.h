// What the kernels for language models compute.
#pragma once

#include "cpu/kernels.h"

namespace intel_ext::cpu {

// Dense rows, each divided by the root of its mean square plus `epsilon`, times `weight`.
struct RmsNorm {
  const void* input;
  const void* weight;
  void* out;
  Dtype dtype;
  int64_t rows;
  int64_t columns;
  float epsilon;
};

// Turns each feature of the first half with its partner in the second.
struct Rotary {
  Heads input;
  Heads cosines;
  Heads sines;
  Heads out;
  int64_t batch;
  int64_t heads;
  int64_t tokens;
  int64_t features;
  bool passes_back = false;  // `input` is the result's gradient, and `out` the input's
};

}  // namespace intel_ext::cpu
