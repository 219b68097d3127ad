// Operands as scaled 16-bit integers, which x86 multiplies in pairs at up to twice fp32's rate.
//
// A sum is cut into blocks. In each, a row of either operand has one scale, which brings its 2-norm
// to a fixed size. By Cauchy and Schwarz no sum of products then leaves 32 bits.
//
// Rounding adds 1e-5 of the product of the two norms to a sum. For unrelated operands, the sum's
// own size is that product over the root of the block's length. Where the two are large in
// different places it is less, and so every use either balances them or checks the result.
#pragma once

#include "cpu/kernels/matmul/tile.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

// The first keeps every element within 16 bits by itself. Rounding adds at most 16 to each, and
// their product is still below 2^31.
inline constexpr float kRowNorm = 32700;
inline constexpr float kLaneNorm = 65400;
// Of one sum, in units of the product of the two scales.
inline constexpr double kSumVariance = (kRowNorm * kRowNorm + kLaneNorm * kLaneNorm) / 12;

// How a sum is cut. The error is at most a fifth of one rounding to bf16, or two thirds of one to
// fp16, whose digits TF32 has too. Winograd's transforms multiply it by about five.
struct Blocks {
  Blocks(int64_t total, Dtype compute, Method method = Method::int16)
      : total(total),
        length(round_up(even_piece(total, method == Method::int16_winograd ? 256
                                          : compute != Dtype::bf16         ? 192
                                                                           : 1024),
                        2 * kLanes)),
        count(ceil_div(total, length)),
        steps(ceil_div(total, 2)) {}

  Span operator[](int64_t i) const { return {i * length, min(length, total - i * length)}; }
  // Of a scaled row. The extra line keeps rows in different cache sets.
  int64_t row_bytes() const { return round_up(2 * total, 2 * kCacheLine) + kCacheLine; }

  int64_t total;
  int64_t length;  // of all but the last: whole vectors of pairs
  int64_t count;
  int64_t steps;  // in all
};

// One block of a tile's rows.
struct ScaledRows {
  char* data;
  int64_t row_bytes;
  float* scales;
  int64_t scale_stride = 1;
};

// Scales `length` elements of each row, after multiplying them by `balance` if that is given.
// Returns false if a row that is not all zeros has a norm beyond 1e-15 to 1e15, or none.
bool scale_rows(const Rows& from, int64_t rows, int64_t length, const float* balance,
                const ScaledRows& to);

// Writes one block of one vector of a panel: a step of scales, and then the steps. `from` is
// [element][lane], and may be `to`. Returns the lanes that are *drowned*: a few outliers have set
// the scale, and left the other elements fewer digits than bf16 has.
Ints scale_lanes(const float* from, int64_t from_stride, int64_t length, float* to,
                 int64_t to_stride, float norm = kLaneNorm);

// Whether no product of two such scales and a sum leaves fp32's range.
INTEL_EXT_INLINE bool are_ordinary(Vec scales) {
  return !any_lane(~(scales == 0.f || (scales > 0x1p-60f && scales < 0x1p40f)));
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
