// Code that has never run on its hardware tries a tiny input first. Nothing is timed.
#pragma once

#include <c10/util/FunctionRef.h>

#include <map>

#include "cuda/kernels.h"
#include "ops/calls.h"

namespace intel_ext::ops {

// What went wrong, or nothing if `is_right` returned true. It runs on plain ops, unobserved.
std::string fault_in(const std::string& route, c10::function_ref<bool()> is_right);

// The faults since the last call, by route.
INTEL_EXT_API std::map<std::string, std::string> take_failed_proofs();

// Of AVX-VNNI and NEON's dot product. Only the first call does anything.
void prove_quads();

// Of a GPU's kernels. Their tensors lie on `memory`, which is the CPU for a simulated one.
std::string device_fault(const cuda::Library& library, c10::DeviceIndex index, c10::Device memory);

}  // namespace intel_ext::ops
