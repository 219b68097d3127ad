// A linear layer with too few rows to fill a vector: dot products along the stock weight's rows,
// at the speed at which memory delivers them. With too few outputs, input and weight trade places.

#include "cpu/kernels/drivers.h"
#include "cpu/kernels/isa/copy.h"
#include "cpu/kernels/isa/partition.h"
#include "cpu/kernels/matmul/epilogue.h"
#include "cpu/kernels/matmul/strips.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// Four weight rows against up to kRowsAtOnce inputs: the sums, the weights and one input fit in
// registers.
constexpr int kOutputsAtOnce = 4;
constexpr int kRowsAtOnce = kRegisters == 32 ? 4 : 2;
constexpr int64_t kStrip = 32;  // outputs in a task
// Each of the four rows is from a run of this many. Large weights have their runs far apart, and
// the next task goes on with each: a core reads memory a third faster from four places than from
// one.
constexpr int64_t kRun = kStrip / kOutputsAtOnce;
constexpr int64_t kLead = 1024;  // bytes of each run that are on their way, at least

struct Dots {
  const float* input;  // rows padded with zeros to whole vectors
  int64_t input_stride;
  const char* weights[kOutputsAtOnce];
  int64_t ahead;       // bytes past each of those, to prefetch from
  int64_t ahead_step;  // for each vector
  int64_t length;
  Dtype rounding;
  float* sums;  // [row][kStrip]
};

template <Dtype kWeight, int kRows>
void dot(const Dots& shared) {
  const Dots d = shared;
  int64_t ahead = d.ahead;
  Vec sums[kRows][kOutputsAtOnce];
  INTEL_EXT_UNROLL
  for (int i = 0; i < kRows * kOutputsAtOnce; ++i)
    sums[i / kOutputsAtOnce][i % kOutputsAtOnce] = Vec{};
  const auto vector = [&](int64_t k, int64_t count) INTEL_EXT_ALWAYS {
    Vec w[kOutputsAtOnce];
    INTEL_EXT_UNROLL
    for (int j = 0; j < kOutputsAtOnce; ++j) {
      __builtin_prefetch(d.weights[j] + ahead, 0, 2);
      w[j] = round_to(load(element(d.weights[j], kWeight, k), kWeight, count), d.rounding);
    }
    ahead += d.ahead_step;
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
  constexpr int kRowsInVector = kLanes / kOutputsAtOnce;
  INTEL_EXT_UNROLL
  for (int first = 0; first < kRows; first += kRowsInVector) {
    Vec each[kLanes];
    INTEL_EXT_UNROLL
    for (int n = 0; n < kLanes; ++n) {
      const int i = first + n / kOutputsAtOnce;
      each[n] = i < kRows ? sums[i][n % kOutputsAtOnce] : Vec{};
    }
    float totals[kLanes];
    store(totals, sum_each(each));
    INTEL_EXT_UNROLL
    for (int i = first; i < first + kRowsInVector; ++i) {
      if (i >= kRows) continue;
      INTEL_EXT_UNROLL
      for (int j = 0; j < kOutputsAtOnce; ++j)
        d.sums[i * kStrip + j * kRun] = totals[(i - first) * kOutputsAtOnce + j];
    }
  }
}

template <int kRows = kRowsAtOnce>
void dot_rows(const Dots& dots, Dtype weight, int64_t rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return dot_rows<kRows - 1>(dots, weight, rows);
  }
  with_dtype(weight, [&](auto dtype) { dot<decltype(dtype)::kDtype, kRows>(dots); });
}

// Passes strips of each layer's weight over the few rows of the input. `use(layer, strip, sums)`
// gets their products as [row][kStrip].
template <class Use>
void all_dots(const Stage& stage, const Threads& threads, const Use& use) {
  const Linear& l = stage.layers[0];
  const Strips strips(stage, kStrip);
  const int64_t stride = round_up(l.inputs, kLanes), passes = ceil_div(l.rows, kRowsAtOnce);
  const double vectors = double(strips.outputs) * stride / kLanes;
  // Weights that are small enough to be found in L2 cost little to read.
  const bool are_small = vectors * kVectorBytes <= l2_bytes() / 2;
  const int workers = workers_for(threads, vectors * (l.rows + (are_small ? 1 : 8)));
  parallel(threads, workers, strips.count, [&](Tasks& tasks) {
    float* input =
        reinterpret_cast<float*>(scratch((l.rows * (stride + kStrip) + kLanes) * sizeof(float)));
    float* sums = input + l.rows * stride;
    for (int64_t i = 1; i <= l.rows; ++i) store(input + i * stride - kLanes, Vec{});
    convert_rows({input, Dtype::f32, stride}, l.input, l.rows, l.inputs, l.compute);

    Dots dots = {};
    dots.input_stride = stride;
    dots.length = l.inputs;
    dots.rounding = rounding_for(l.weight.dtype, l.compute);
    const auto run = [&](int64_t layer, Span strip) {
      const Rows& weight = stage.layers[layer].weight;
      const int64_t outputs = stage.layers[layer].outputs, size = size_of(weight.dtype);
      const int64_t first = are_small ? strip.first : strip.first / kOutputsAtOnce;
      const int64_t apart = are_small ? kRun : ceil_div(outputs, kStrip) * kRun;
      const int64_t lead = passes > 1 ? max(kLead, weight.stride * size) : kLead;
      for (int64_t at = 0; at < min(kRun, outputs - first); ++at) {
        for (int j = 0; j < kOutputsAtOnce; ++j)
          dots.weights[j] = element(weight, min(first + j * apart + at, outputs - 1), 0);
        // The passes share out the fetching, so that memory is never idle.
        const char* const end = element(weight, outputs - 1, 0);
        const bool fetches = end - dots.weights[kOutputsAtOnce - 1] >= lead + kVectorBytes;
        dots.ahead = fetches ? lead : 0;
        dots.ahead_step = fetches ? kLanes * size / passes : 0;
        for (int64_t row = 0; row < l.rows; row += kRowsAtOnce) {
          dots.input = input + row * stride;
          dots.sums = sums + row * kStrip + at;
          dot_rows(dots, weight.dtype, l.rows - row);
          dots.ahead += dots.ahead_step * (stride / kLanes);
        }
      }
      const int64_t width = are_small ? kStrip : kRun;
      for (int64_t j = 0; j < kStrip / width && first + j * apart < outputs; ++j)
        use(layer, Span{first + j * apart, min(width, outputs - first - j * apart)},
            sums + j * kRun);
      return true;
    };
    for (int64_t task; (task = tasks.next()) >= 0;) strips.visit(task, run);
  });
}

}  // namespace

void few_row_linear(const Stage& stage, const Threads& threads) {
  all_dots(stage, threads, [&](int64_t layer, Span outputs, const float* sums) {
    const Epilogue& epilogue = stage.epilogues[layer];
    finish_for(epilogue)(epilogue, sums, kStrip,
                         {0, outputs.first, stage.layers[0].rows, outputs.count});
  });
}

void few_output_linear(const Linear& l, const Epilogue& epilogue, const Threads& threads) {
  const Finish finish = finish_for(epilogue);
  const Linear traded = {l.weight, l.input, l.outputs, l.inputs, l.rows, l.compute};
  all_dots({1, &traded, &epilogue}, threads, [&](int64_t, Span rows, const float* sums) {
    float turned[kStrip * kFewOutputs + kLanes] = {};
    transpose_rows({turned, Dtype::f32, kFewOutputs}, {sums, Dtype::f32, kStrip}, l.outputs,
                   rows.count);
    finish(epilogue, turned, kFewOutputs, {rows.first, 0, rows.count, l.outputs});
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
