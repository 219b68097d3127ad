// The backward pass of LayerNorm and RMSNorm.
#pragma once

#include "ops/calls.h"

namespace intel_ext::ops {

struct NormBackward {
  at::Tensor gradient, input;  // plain, and of one shape and dtype
  int64_t columns;
  OptionalTensor weight;
  // LayerNorm's, of each row. RMSNorm has `epsilon` instead.
  at::Tensor mean, inverse_deviation;
  double epsilon;
  bool for_input, for_parameters;
};

// The parameters' are vectors of floats.
struct NormGradients {
  at::Tensor input, weight, bias;
};

NormGradients norm_gradients(const NormBackward& backward);

}  // namespace intel_ext::ops
