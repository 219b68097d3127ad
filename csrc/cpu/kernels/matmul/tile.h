// The register tile that every matrix product and dense convolution is made of:
//
//   sums[i][j] = sum over steps k of rows[i][k] * panel[k][j]
//
// A step is four bytes of each row, broadcast to all lanes: one float, a pair of bf16, or a pair of
// scaled 16-bit integers (scaled.h).
#pragma once

#include "cpu/kernels/isa/partition.h"
#include "cpu/kernels/matmul/quick_finish.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

inline constexpr int64_t kStepBytes = 4;

// With 32 registers, 6 x 4 sums, 4 panel vectors and a broadcast fill 29. With 16 and FMA, 4 x 3
// fills them all and loads 7 operands for 12 products where 6 x 2 loads 8, which is worth 8% on a
// core that another thread shares. Without FMA a product needs a register of its own.
inline constexpr int kBestVectors = kLanes == 16 ? 4 : kLanes == 8 ? 3 : 2;
inline constexpr int kMaxVectors = kLanes == 4 ? 2 : 4;
// Narrow tiles take 8 rows: two FMA units with a latency of four need 8 independent sums, and more
// rows would run out of registers for their addresses.
inline constexpr int kMaxRows = 8;
constexpr int tile_rows(int64_t vectors) {
  return min(kMaxRows, (kRegisters == 32 ? 24 : 12) / vectors);
}
// A multiple of every tile's height.
inline constexpr int64_t kWholeTiles = 24;

// The panel width that covers `columns` most evenly: 5 vectors as 3 and 2, not as 4 and 1.
constexpr int64_t panel_width(int64_t columns) {
  const int64_t vectors = ceil_div(columns, kLanes);
  return (vectors <= kMaxVectors ? vectors : even_piece(vectors, kBestVectors)) * kLanes;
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

// Memory to pull into L2 meanwhile, for later tiles.
struct Prefetch {
  const char* address;
  int64_t per_step;  // bytes
};

// Spreads `bytes` of `array`, from `first` on, over `steps`. It stops short of the array's end:
// each prefetch from a page that is not mapped walks the page tables, and takes as long as ten
// steps.
inline Prefetch prefetch_of(const void* array, int64_t array_bytes, int64_t first, int64_t bytes,
                            int64_t steps) {
  const char* start = static_cast<const char*>(array);
  if (first >= array_bytes) return {start + array_bytes - 1, 0};
  return {start + first,
          min(min(kCacheLine, ceil_div(bytes, steps)), (array_bytes - first) / steps)};
}

// A column of tiles: `count` rows times one panel.
struct Tiles {
  const char* const* rows = nullptr;  // where each starts; if null, they are evenly spaced
  const void* first_row = nullptr;
  int64_t row_bytes = 0;
  int64_t count;
  const Run* runs;
  int64_t run_count = 1;
  const void* panel;  // [step][vector]
  int64_t width;
  bool pairs;
  float* sums;
  int64_t sums_stride;
  bool accumulate;                      // into `sums`, rather than overwriting them
  const QuickFinish* finish = nullptr;  // if given, `sums` are not written
  int64_t step_bytes = kStepBytes;  // more where the rows lie side by side, as a panel's lanes do
  // If given, there is one run, of integers, and the panel starts with a step of its own scales.
  const float* row_scales = nullptr;
};

double integer_rate();

// Moves `prefetch` on by the steps of all the tiles.
void multiply(const Tiles& tiles, Prefetch& prefetch);

constexpr int64_t tiles_in(int64_t rows, int64_t width) {
  return ceil_div(rows, tile_rows(width / kLanes));
}

// The same for a plain matrix.
struct Strip {
  const void* rows;
  int64_t row_bytes;
  int64_t count;
  int64_t steps;
  const void* panel;
  int64_t width;
  bool pairs;
  float* sums;
  int64_t sums_stride;
  bool accumulate;
  const float* row_scales = nullptr;
};

INTEL_EXT_INLINE void multiply_strip(const Strip& s, Prefetch& prefetch) {
  const Run run = {0, s.steps};
  multiply({nullptr, s.rows, s.row_bytes, s.count, &run, 1, s.panel, s.width, s.pairs, s.sums,
            s.sums_stride, s.accumulate, nullptr, kStepBytes, s.row_scales},
           prefetch);
}

INTEL_EXT_INLINE void multiply_strip(const Strip& strip) {
  Prefetch none = {static_cast<const char*>(strip.panel), 0};
  multiply_strip(strip, none);
}

// Two vectors of floats, which bf16 holds exactly, as one vector of pairs.
INTEL_EXT_INLINE Vec pair_up(Vec low, Vec high) {
  return (Vec)((Bits)low >> 16 | ((Bits)high & 0xffff0000));
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
