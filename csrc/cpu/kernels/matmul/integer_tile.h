// The register tile of the int8 layers, and what becomes of its sums.
#pragma once

#include "cpu/kernels/isa/bytes.h"
#include "cpu/kernels/matmul/epilogue.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

// Outputs in a task: a cache line of bytes, so that no two threads write to one.
inline constexpr int64_t kIntegerStrip = 64;
// A step of the tile: two quads.
inline constexpr int64_t kOctet = 8;

constexpr int64_t panel_bytes(int64_t length) {
  return round_up(length, kBlockInputs) * kPanelOutputs;
}

// `count` rows of unsigned bytes times the panels of one strip.
struct IntegerStrip {
  const uint8_t* rows;  // each readable to a whole octet
  int64_t row_bytes;
  int64_t count;
  const IntegerWeight* weight;
  int64_t first_panel;
  int64_t panels;
  bool has_headroom;
  int32_t* sums;  // [row][kIntegerStrip]
};

void multiply(const IntegerStrip& strip);

// Applies the epilogue to a strip's `sums`, which it overwrites. `spare` is as large.
void finish_integers(const IntegerConvolution& c, const Epilogue& epilogue, const Region& region,
                     int32_t* sums, float* spare);

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
