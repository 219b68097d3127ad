// The register tile that every matrix product and dense convolution is made of:
//
//   sums[i][j] = sum over steps k of rows[i][k] * panel[k][j]
//
// A step is four bytes of each row, broadcast to all lanes: one float, or a pair of bf16.
#pragma once

#include "cpu/target/elements.h"
#include "cpu/target/partition.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

inline constexpr int64_t kStepBytes = 4;

// 6 x 4 sums, 4 panel vectors and a broadcast fill 29 of 32 registers; 6 x 2, 2 and 1 fill 15
// of 16.
inline constexpr int kMaxVectors = kRegisters == 32 ? 4 : 2;
inline constexpr int kMaxWidth = kMaxVectors * kLanes;
// Narrower tiles take 8 rows: two FMA units with a latency of four need 8 independent sums, and
// more rows would run out of registers for their addresses.
inline constexpr int kMaxRows = 8;
constexpr int tile_rows(int64_t vectors) { return vectors == kMaxVectors ? 6 : kMaxRows; }

// The panel width that covers `columns` most evenly: 5 vectors as 3 and 2, not as 4 and 1.
constexpr int64_t panel_width(int64_t columns) {
  return even_piece(ceil_div(columns, kLanes), kMaxVectors) * kLanes;
}

// Whether products in `compute` precision take pairs of bf16, or operands widened to fp32.
constexpr bool uses_pairs(Dtype compute) { return kNativeBf16 && compute == Dtype::bf16; }
constexpr Dtype operand_dtype(Dtype compute) {
  return uses_pairs(compute) ? Dtype::bf16 : Dtype::f32;
}
constexpr int64_t steps_for(int64_t elements, Dtype compute) {
  return uses_pairs(compute) ? ceil_div(elements, 2) : elements;
}

// Steps that lie side by side in every row, `offset` bytes from the row's start.
struct Run {
  int64_t offset;
  int64_t steps;
};

// Memory to pull into L2 meanwhile, for a later tile. The address may be invalid.
struct Prefetch {
  uintptr_t address;
  int64_t per_step;  // bytes
  int64_t per_run;
};

// The commonest epilogue, clamp(scale * sum + shift + residual), which a tile can apply while its
// sums are still in registers. The pointers are those of the tile's first element.
struct QuickFinish {
  const float* scale;
  const float* shift;
  const char* residual;  // may be null
  int64_t residual_stride;
  char* out;
  int64_t out_stride;
  float low;
  float high;
  Dtype dtype;  // of the residual and the output: f32 or bf16
};

struct Tile {
  const char* const* rows;
  const Run* runs;
  int64_t run_count;
  const char* panel;  // [step][vector]
  float* sums;
  int64_t sums_stride;
  bool accumulate;  // into `sums`, rather than overwriting them
  Prefetch prefetch;
  const QuickFinish* finish = nullptr;  // if given, `sums` are not written
};

using TileKernel = void (*)(const Tile&);

// For up to `tile_rows(vectors)` rows.
TileKernel tile_kernel(int64_t rows, int64_t vectors, bool pairs);

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
