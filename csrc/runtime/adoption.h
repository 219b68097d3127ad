// Lets the weight cache watch AOTInductor's constants, whose storages own nothing.
#pragma once

#include <ATen/core/Tensor.h>

namespace intel_ext {

// Makes such a weight watchable, and leaves any other alone. The caller vouches that whoever
// rewrites its memory makes a new storage for it, as AOTInductor does when constants are loaded.
void adopt_weight(const at::Tensor& weight);

}  // namespace intel_ext
