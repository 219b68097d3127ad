// oneDNN's micro-kernel, which libtorch exports, as the tile of our drivers on CPUs with AMX.
#pragma once

#include "cpu/library_tile.h"
#include "ops/calls.h"

namespace intel_ext::ops {

// As torch finds it: the CPU has it for this dtype, and the kernel permits it.
INTEL_EXT_API bool has_amx(at::ScalarType dtype);

// Whether our drivers multiply these on that tile. The first call sets it up, and proves it.
INTEL_EXT_API bool uses_library_tile(cpu::Operands operands);

// For tests: on for all operands, off for all, or as the CPU allows. Where the library cannot take
// some operands, plain loops do its part.
void force_library_tile(std::optional<bool> is_on);

// For tests: the library's sums are wrong, from the next `force_library_tile` on.
INTEL_EXT_API void spoil_library_tile(bool is_spoiled);

}  // namespace intel_ext::ops
