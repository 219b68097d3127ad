#include "cpu/kernels/matmul/scaled_linear.h"

#include "cpu/kernels/isa/bytes.h"
#include "cpu/kernels/isa/copy.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// The size of fewer sums says too little. A layer's other strips then speak for its last.
constexpr int64_t kFewestChecked = 16;

// One rounding has a relative RMS error of 0.42 of its largest. Ours may add what keeps the whole
// within 1.25 times stock's, which rounds the result, and also the weights unless they come
// rounded.
double allowed_variance(const Linear& l) {
  const double rounding = 0.42 * (l.compute == Dtype::bf16 ? 0x1p-8 : 0x1p-11);
  return rounding * rounding * (1.25 * 1.25 * (l.weight.dtype == l.compute ? 1 : 2) - 1);
}

}  // namespace

bool scale_inputs(const Linear& l, Span rows, Span block, float* floats, float* to, int64_t width,
                  Ints& drowned) {
  const int64_t stride = block.count + 16;
  float* const lanes = floats + kLanes * stride;
  convert_rows({floats, Dtype::f32, stride},
               {element(l.input, rows.first, block.first), l.input.dtype, l.input.stride},
               rows.count, block.count, l.compute);
  __builtin_memset(floats + rows.count * stride, 0, (kLanes - rows.count) * stride * sizeof(float));
  transpose_rows({lanes, Dtype::f32, kLanes}, {floats, Dtype::f32, stride}, kLanes, block.count);
  drowned |= scale_lanes(lanes, kLanes, block.count, to, width);
  return are_ordinary(load(to));
}

bool scale_band(const Linear& l, Span outputs, Span block, const ScaledRows& to) {
  const Rows weights = {element(l.weight, outputs.first, block.first), l.weight.dtype,
                        l.weight.stride};
  if (!scale_rows(weights, outputs.count, block.count, nullptr, to)) return false;
  for (int64_t i = 0; i < outputs.count && l.compute == Dtype::f16; ++i) {
    if (to.scales[i] * kRowNorm > 65504) return false;  // one of them may overflow
  }
  // Users of a mask or a selection rely on what an output never reads, and the check of the sums
  // sees only all outputs together. The first row speaks for the band. Its last vector is filled up
  // with zeros.
  const int64_t whole = round_up(block.count, 2 * kLanes);
  Shorts counts = {};
  for (int64_t k = 0; k < whole; k += 2 * kLanes) counts -= (Shorts)load(to.data + 2 * k) == 0;
  const int64_t zeros = sum_lanes(to_floats(widen_pairs((Ints)counts))) - (whole - block.count);
  return to.scales[0] == 0 || zeros <= 1 + block.count / 8;
}

SumCheck::SumCheck(const Linear& l)
    : l_(l), blocks_(Blocks(l.inputs, l.compute).count), allowed_(allowed_variance(l)) {}

bool SumCheck::mend(const Region& r, Ints drowned, const Rows& sums, const Rows& input_scales,
                    const double* weight_squares, const MutableRows& turned) const {
  Vec squares = {};
  for (int64_t j = 0; j < r.columns; ++j) {
    const Vec sum = load(element(sums, j, 0));
    squares += sum * sum;
  }
  int64_t mended = 0;
  for (int64_t i = 0; i < r.rows; ++i) {
    double variance = 0;
    for (int64_t block = 0; block < blocks_; ++block) {
      const double scale = *reinterpret_cast<const float*>(element(input_scales, block, i));
      variance += scale * scale * weight_squares[block];
    }
    const bool passes = kSumVariance * variance <= allowed_ * squares[i] && squares[i] < kInfinity;
    if (!drowned[i] && (passes || r.columns < kFewestChecked)) continue;
    if (++mended > kLanes / 2) return false;
    sum_in_floats(r.row + i, {r.column, r.columns},
                  reinterpret_cast<float*>(element(turned, i, 0)));
  }
  return true;
}

void SumCheck::sum_in_floats(int64_t row, Span outputs, float* sums) const {
  constexpr int kAtOnce = 8;  // to hide the latency of FMA
  with_dtype(l_.weight.dtype, [&](auto dtype) {
    for (int64_t first = 0; first < outputs.count; first += kAtOnce) {
      Vec totals[kAtOnce] = {};
      for (int64_t k = 0; k < l_.inputs; k += kLanes) {
        const Vec x = load(element(l_.input, row, k), l_.input.dtype, l_.inputs - k);
        INTEL_EXT_UNROLL
        for (int j = 0; j < kAtOnce; ++j) {
          const int64_t output = outputs.first + min(first + j, outputs.count - 1);
          totals[j] += x * load(element(l_.weight.data, dtype, output * l_.weight.stride + k),
                                dtype, l_.inputs - k);
        }
      }
      for (int j = 0; j < min(kAtOnce, outputs.count - first); ++j)
        sums[first + j] = sum_lanes(totals[j]);
    }
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
