// A dropout's mask, with the very draws of stock's and a bit for each element.
#pragma once

#include "overrides/kernels.h"

namespace intel_ext::overrides {

// Whether this build of torch draws as we do.
bool draws_as_stock();

// From the default generator, as `cpu::Dropout` reads it.
at::Tensor draw_mask(int64_t count, double probability);

// Both are dense and laid out alike, but an undefined `input` stands for ones.
void apply_mask(const at::Tensor& out, const at::Tensor& input, const at::Tensor& mask,
                float factor);

}  // namespace intel_ext::overrides
