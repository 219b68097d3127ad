// Runs a layer on packed weights, in the form that is fastest for its shape and this CPU.
#pragma once

#include "ops/bound_epilogue.h"
#include "ops/checks.h"

namespace intel_ext::ops {

// `pack(to)` writes the panels of `convolution.filter`. They hold `weight`, with which their
// form is kept if `keep`. `variant` has the sizes and the phase of that form.
void run_packed(cpu::Convolution convolution, const Tail& tail, const at::Tensor& weight, bool keep,
                c10::function_ref<void(void* to)> pack, Emitter& emit = Emitter::at_once(),
                const Form& variant = {});

// The panels of a convolution's `weight`, which has the filter's shape.
void pack_weight(const cpu::Filter& filter, const at::Tensor& weight, void* to);

// A convolution of batched `input`, whose channels are adjacent, to a result of these `sizes`.
cpu::Convolution describe_convolution(const at::Tensor& input, at::IntArrayRef weight_sizes,
                                      at::IntArrayRef sizes, const ConvolutionShape& shape,
                                      int64_t groups, at::ScalarType compute);

}  // namespace intel_ext::ops
