// Our tiles' operands, handed to a library's micro-kernel.
#pragma once

#include "cpu/kernels/matmul/integer_tile.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

// Each does what `multiply` does. Or it returns false: there is no such library, or too little to
// fill its tiles.
bool multiply_in_library(const Tiles& tiles);
bool multiply_in_library(const IntegerStrip& strip);

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
