// Runs a layer on packed weights, in the form that is fastest for its shape and this CPU.
#pragma once

#include "ops/steps.h"

namespace intel_ext::ops {

// `pack(to)` writes the panels of `convolution.filter`. What is made of them is kept with `owner`,
// if that is given.
void run_packed(cpu::Convolution convolution, const Tail& tail, const at::Tensor* owner,
                c10::function_ref<void(void* to)> pack);

}  // namespace intel_ext::ops
