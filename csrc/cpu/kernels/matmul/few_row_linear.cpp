// A linear layer with too few rows to fill a vector: dot products along the stock weight's rows,
// at the speed at which memory delivers them. With too few outputs, input and weight trade places.

#include "cpu/kernels/drivers.h"
#include "cpu/kernels/isa/copy.h"
#include "cpu/kernels/isa/partition.h"
#include "cpu/kernels/matmul/epilogue.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// Four weight rows against up to kRowsAtOnce inputs: the sums, the weights and one input fit in
// registers.
constexpr int kOutputsAtOnce = 4;
constexpr int kRowsAtOnce = kRegisters == 32 ? 4 : 2;
constexpr int64_t kStrip = 32;  // outputs in a task

struct Dots {
  const float* input;  // rows padded with zeros to whole vectors
  int64_t input_stride;
  const char* weights[kOutputsAtOnce];
  int64_t ahead;  // bytes from a weight row to the one that takes its place next
  int64_t length;
  Dtype rounding;
  float* sums;  // [row][kStrip]
};

template <Dtype kWeight, int kRows>
void dot(const Dots& shared) {
  const Dots d = shared;
  Vec sums[kRows][kOutputsAtOnce];
  INTEL_EXT_UNROLL
  for (int i = 0; i < kRows * kOutputsAtOnce; ++i)
    sums[i / kOutputsAtOnce][i % kOutputsAtOnce] = Vec{};
  const auto vector = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
    Vec w[kOutputsAtOnce];
    INTEL_EXT_UNROLL
    for (int j = 0; j < kOutputsAtOnce; ++j) {
      const char* at = element(d.weights[j], kWeight, k);
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(at) + d.ahead),
                         0, 2);
      w[j] = round_to(load(at, kWeight, count), d.rounding);
    }
    INTEL_EXT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Vec x = load(d.input + i * d.input_stride + k);
      INTEL_EXT_UNROLL
      for (int j = 0; j < kOutputsAtOnce; ++j) sums[i][j] += x * w[j];
    }
  };
  int64_t k = 0;
  for (; k + kLanes <= d.length; k += kLanes) vector(k, kLanes);
  if (k < d.length) vector(k, d.length - k);
  INTEL_EXT_UNROLL
  for (int i = 0; i < kRows; ++i) {
    INTEL_EXT_UNROLL
    for (int j = 0; j < kOutputsAtOnce; ++j) d.sums[i * kStrip + j] = sum_lanes(sums[i][j]);
  }
}

template <int kRows = kRowsAtOnce>
void dot_rows(const Dots& dots, Dtype weight, int64_t rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return dot_rows<kRows - 1>(dots, weight, rows);
  }
  with_dtype(weight, [&](auto dtype) { dot<decltype(dtype)::kDtype, kRows>(dots); });
}

// Passes strips of the `many` rows of `streamed` over the `few` of `held`. `use(strip, sums)` gets
// their products as [few][kStrip].
template <class Use>
void all_dots(const Linear& l, const Rows& held, int64_t few, const Rows& streamed, int64_t many,
              const Threads& threads, const Use& use) {
  const int64_t stride = round_up(l.inputs, kLanes);
  const int workers = workers_for(threads, double(many) * stride / kLanes * (few + 8));
  parallel(threads, workers, ceil_div(many, kStrip), [&](Tasks& tasks) {
    float* input = reinterpret_cast<float*>(scratch(few * (stride + kStrip) * sizeof(float)));
    float* sums = input + few * stride;
    for (int64_t i = 1; i <= few; ++i) store(input + i * stride - kLanes, Vec{});
    convert_rows({input, Dtype::f32, stride}, held, few, l.inputs, l.compute);

    Dots dots = {};
    dots.input_stride = stride;
    dots.length = l.inputs;
    dots.rounding = rounding_for(streamed.dtype, l.compute);
    for (int64_t task; (task = tasks.next()) >= 0;) {
      const Span strip = {task * kStrip, min(kStrip, many - task * kStrip)};
      for (int64_t at = 0; at < strip.count; at += kOutputsAtOnce) {
        for (int j = 0; j < kOutputsAtOnce; ++j) {
          dots.weights[j] = element(streamed, strip.first + min(at + j, strip.count - 1), 0);
        }
        const bool more = strip.first + at + 2 * kOutputsAtOnce <= many;
        dots.ahead = more ? kOutputsAtOnce * streamed.stride * size_of(streamed.dtype) : 0;
        for (int64_t row = 0; row < few; row += kRowsAtOnce) {
          dots.input = input + row * stride;
          dots.sums = sums + row * kStrip + at;
          dot_rows(dots, streamed.dtype, few - row);
        }
      }
      use(strip, sums);
    }
  });
}

}  // namespace

void few_row_linear(const Linear& l, const Epilogue& epilogue, const Threads& threads) {
  const Finish finish = finish_for(epilogue);
  all_dots(l, l.input, l.rows, l.weight, l.outputs, threads, [&](Span outputs, const float* sums) {
    finish(epilogue, sums, kStrip, {0, outputs.first, l.rows, outputs.count});
  });
}

void few_output_linear(const Linear& l, const Epilogue& epilogue, const Threads& threads) {
  const Finish finish = finish_for(epilogue);
  all_dots(l, l.weight, l.outputs, l.input, l.rows, threads, [&](Span rows, const float* sums) {
    float turned[kStrip * kFewOutputs + kLanes] = {};
    transpose_rows({turned, Dtype::f32, kFewOutputs}, {sums, Dtype::f32, kStrip}, l.outputs,
                   rows.count);
    finish(epilogue, turned, kFewOutputs, {rows.first, 0, rows.count, l.outputs});
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
