// What the kernels of training compute. Each works on dense [rows, columns] of one dtype, where a
// column is a channel. Arrays of a float for each channel are padded by kChannelPadding.
#pragma once

#include "cpu/kernels.h"

namespace intel_ext::cpu {

// Sums down the columns are made for each of `pieces` even runs of rows, and the caller adds those
// up, so that the result does not depend on which thread took which.
struct Columns {
  Dtype dtype;
  int64_t rows;
  int64_t columns;
  int64_t pieces;
  int64_t stride;  // between two arrays of sums: `columns` and its padding
};

struct Moments {
  Columns shape;
  const void* input;
  // [piece][2]: the mean, less the input's first row; and the squared distances from that mean.
  float* sums;
};

// The gradient through an epilogue. With z = scale * saved + shift and x = input - mean,
//
//   d = gradient * factor * activation'(z)
//   out = d, or terms[0] * (d - terms[2]) + terms[1] * x
//   factor_gradient = gradient * activation(z)
//
// Every pointer but `gradient` may be null.
struct TailGradient {
  Columns shape;
  const void* gradient;
  Activation activation = Activation::none;  // a clamp passes what lies strictly inside its bounds
  float alpha = 0;
  float beta = 0;
  const void* saved = nullptr;
  bool saved_result = false;  // `saved` is activation(z), of a clamp, sigmoid or tanh
  const float* scale = nullptr;
  const float* shift = nullptr;
  const float* slope = nullptr;
  const void* factor = nullptr;
  const void* input = nullptr;
  const float* mean = nullptr;
  const float* terms[3] = {};
  void* out = nullptr;
  void* factor_gradient = nullptr;
  // [piece][2][3]: of d, of d * x, and of the slope's gradient; then room for a part of each.
  float* sums = nullptr;
  // If it is not 0, `terms[0]` moves on by `columns` after so many pieces.
  int64_t pieces_per_term = 0;
};

// Through LayerNorm, or without a `mean` through RMSNorm. The last two may be null.
struct NormGradient {
  Columns shape;
  const void* gradient;
  const void* input;
  const float* weight;
  const float* mean;               // of each row, as is the next
  const float* inverse_deviation;  // if null, it is made again with `epsilon`
  float epsilon;
  void* out;
  float* sums;  // [piece][2]: the weight's gradient, and the bias's
};

// Of a convolution's weight, as a sum of `pieces`.
struct WeightGradient {
  Convolution convolution;
  const void* gradient;  // of its result: dense, channels-last, and in the input's dtype
  int64_t pieces;
  float* out;  // [piece][output][tap][input]
};

// Of a depthwise convolution's input, with one output for each, and a kernel of at most 8 by 8.
struct InputGradient {
  Convolution convolution;  // with its packed weights
  const void* gradient;
  void* out;  // like the gradient: dense, channels-last, and in the input's dtype
};

}  // namespace intel_ext::cpu
