// A transposed convolution, which is also the gradient of an ordinary one's input.
#pragma once

#include "ops/bound_epilogue.h"
#include "ops/checks.h"

namespace intel_ext::ops {

struct Transposed {
  at::Tensor input;       // batched, with adjacent channels
  at::Tensor weight;      // [inputs, outputs of a group, ...]
  at::IntArrayRef sizes;  // of the result
  const ConvolutionShape& shape;
  int64_t groups;
  Policy policy;  // with its dtype
};

// Whether the taps of each phase are evenly spaced, and the phases few enough.
bool has_phases(at::IntArrayRef stride, at::IntArrayRef dilation, int64_t axes);

void convolve_transposed(const Transposed& call, const Tail& tail, Emitter& emit);

}  // namespace intel_ext::ops
