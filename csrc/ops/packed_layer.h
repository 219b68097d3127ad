// Runs a layer on packed weights, in the form that is fastest for its shape and this CPU.
#pragma once

#include "ops/bound_epilogue.h"

namespace intel_ext::ops {

// `pack(to)` writes the panels of `convolution.filter`. They hold `weight`, with which their
// form is kept if `keep`.
void run_packed(cpu::Convolution convolution, const Tail& tail, const at::Tensor& weight, bool keep,
                c10::function_ref<void(void* to)> pack, Emitter& emit = Emitter::at_once());

}  // namespace intel_ext::ops
