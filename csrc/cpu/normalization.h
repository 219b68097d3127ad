// What the kernels of softmax and the norms compute.
#pragma once

#include "cpu/kernels.h"

namespace intel_ext::cpu {

// If they are given, a norm first writes their sum to its input, a row at a time.
struct Addends {
  const void* first = nullptr;
  const void* second = nullptr;
};

// Along dense rows.
struct Softmax {
  const void* input;
  void* out;
  Dtype dtype;
  int64_t rows;
  int64_t columns;
  float* logs = nullptr;  // [row][2]: the peak, and the logarithm of the denominator relative to it
};

// Of dense, channels-first images.
struct GroupNorm {
  const void* input;
  void* out;
  Dtype dtype;
  int64_t batch;
  int64_t groups;
  int64_t channels;  // in each group
  int64_t pixels;
  const float* weight;
  const float* bias;
  float epsilon;
  float* mean;  // [image][group], as is the next
  float* inverse_deviation;
};

}  // namespace intel_ext::cpu
