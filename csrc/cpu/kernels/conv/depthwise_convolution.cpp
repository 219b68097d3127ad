// The usual depthwise convolutions, read where they lie: 2, 3, 5 or 7 taps wide with a stride of
// 1, and 3 or 5 with one of 2.
//
// A run of outputs in one row is computed for all channels in turn. Its inputs are found through a
// table of pixels, in which the padding is a pixel of zeros, so the inner loop has no edge cases.
// With a dilation, a run's outputs lie that far apart, and so share their inputs as neighbours do.

#include "cpu/kernels/drivers.h"
#include "cpu/kernels/matmul/epilogue.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// Outputs in registers at once: 7 or 8, whichever divides the row better. With 7 weights and an
// input they fill 16 registers.
constexpr int kMostOutputs = 8;
constexpr int kMostTaps = 7;
constexpr int kMostColumns = (kMostOutputs - 1) * 2 + kMostTaps;

struct Sweep {
  const char* pixels[kMostTaps][kMostColumns];
  int64_t rows;          // of the kernel, that lie inside the image
  const float* weights;  // of the first of them
  int64_t taps;
  int64_t channels;
  const QuickFinish* finish;  // if given, it takes the whole vectors in place of `sums`
  float* sums;
  int64_t sums_stride;
};

template <Dtype kDtype, int kWidth, int kStride, int kOutputs>
INTEL_EXT_INLINE void sum_window(const Sweep& s, int64_t channel, int64_t count,
                                 Vec (&sums)[kOutputs][1]) {
  INTEL_EXT_EACH_SUM(sums, sum = Vec{});
  const float* weights = s.weights + channel * s.taps;
  for (int64_t y = 0; y < s.rows; ++y, weights += kWidth * kLanes) {
    Vec w[kWidth];
    INTEL_EXT_UNROLL
    for (int tap = 0; tap < kWidth; ++tap) w[tap] = in_register(load(weights + tap * kLanes));
    // Each input is loaded once and serves every output whose window holds it.
    INTEL_EXT_UNROLL
    for (int column = 0; column < (kOutputs - 1) * kStride + kWidth; ++column) {
      const Vec input =
          in_register(load(element(s.pixels[y][column], kDtype, channel), kDtype, count));
      INTEL_EXT_UNROLL
      for (int i = 0; i < kOutputs; ++i) {
        const int tap = column - i * kStride;
        if (tap >= 0 && tap < kWidth) sums[i][0] += input * w[tap];
      }
    }
  }
}

template <Dtype kDtype, int kWidth, int kStride, int kOutputs>
void sweep(const Sweep& s) {
  Vec sums[kOutputs][1];
  float* const kept = s.sums;
  const int64_t stride = s.sums_stride;
  int64_t channel = 0;
  for (; channel + kLanes <= s.channels; channel += kLanes) {
    sum_window<kDtype, kWidth, kStride>(s, channel, kLanes, sums);
    if (s.finish) {
      finish_in_registers(*s.finish, 0, channel, sums);
    } else {
      INTEL_EXT_EACH_SUM(sums, store(kept + i * stride + channel, sum));
    }
  }
  if (channel < s.channels) {
    sum_window<kDtype, kWidth, kStride>(s, channel, s.channels % kLanes, sums);
    INTEL_EXT_EACH_SUM(sums, store(kept + i * stride + channel, sum));
  }
}

using SweepKernel = void (*)(const Sweep&);

template <Dtype kDtype, int kOutputs>
SweepKernel sweep_for(const Axis& a) {
  if (a.kernel == 3)
    return a.stride == 1 ? sweep<kDtype, 3, 1, kOutputs> : sweep<kDtype, 3, 2, kOutputs>;
  if (a.kernel == 5)
    return a.stride == 1 ? sweep<kDtype, 5, 1, kOutputs> : sweep<kDtype, 5, 2, kOutputs>;
  if (a.kernel == 2 && a.stride == 1) return sweep<kDtype, 2, 1, kOutputs>;
  return a.kernel == 7 && a.stride == 1 ? sweep<kDtype, 7, 1, kOutputs> : nullptr;
}

struct Plan {
  SweepKernel kernel;
  int64_t outputs;  // in a sweep
  int64_t columns;  // of the input, that they read
};

// The taps of an axis that lie inside the input, of `count` from position `first` on.
Span inside(const Axis& a, int64_t first, int64_t count) {
  if (first >= 0 && first + (count - 1) * a.dilation < a.input) return {0, count};
  const int64_t begin = min(count, ceil_div(max(0, -first), a.dilation));
  return {begin, clamp(ceil_div(max(0, a.input - first), a.dilation), begin, count) - begin};
}

Epilogue from_channel(Epilogue e, int64_t first) {
  const auto skip = [&](auto& rows) {
    if (rows.data) rows.data = element(rows, 0, first);
  };
  skip(e.before);
  skip(e.after);
  skip(e.out);
  e.scale += first;
  e.shift += first;
  if (e.slope) e.slope += first;
  return e;
}

// For the outputs of one row from `phase` on, a dilation apart.
void run_row(const Convolution& c, const Epilogue& whole, const Plan& plan, int64_t row,
             int64_t phase, const char* zeros, Sweep& s) {
  const Axis &height = c.height, &width = c.width;
  const int64_t top = row % height.output * height.stride - height.padding;
  const Span taps = inside(height, top, height.kernel);
  s.rows = taps.count;
  s.weights = static_cast<const float*>(c.packed) + taps.first * width.kernel * kLanes;
  const int64_t row_step = height.dilation * height.input_stride;
  const int64_t origin =
      row / height.output * c.batch_stride + top * height.input_stride + taps.first * row_step;
  const int64_t pixel_bytes = width.dilation * width.input_stride * size_of(c.input_dtype);
  const Epilogue epilogue = every_nth_row(whole, row * width.output + phase, width.dilation);
  const Finish finish = finish_for(epilogue);

  const int64_t outputs = ceil_div(width.output - phase, width.dilation);
  for (int64_t x = 0; x < outputs; x += plan.outputs) {
    const int64_t left = (phase + x * width.dilation) * width.stride - width.padding;
    const auto [begin, count] = inside(width, left, plan.columns);
    const int64_t first = origin + (left + begin * width.dilation) * width.input_stride;
    for (int64_t y = 0; y < s.rows; ++y) {
      const char* pixel = element(c.input, c.input_dtype, first + y * row_step);
      int64_t i = 0;
      for (; i < begin; ++i) s.pixels[y][i] = zeros;
      for (; i < begin + count; ++i, pixel += pixel_bytes) s.pixels[y][i] = pixel;
      for (; i < plan.columns; ++i) s.pixels[y][i] = zeros;
    }
    Region region = {x, 0, min(plan.outputs, outputs - x), s.channels};
    const QuickFinish quick = quick_finish(epilogue, region);
    s.finish = is_quick(epilogue) && region.rows == plan.outputs ? &quick : nullptr;
    plan.kernel(s);
    region.column = s.finish ? s.channels / kLanes * kLanes : 0;
    region.columns -= region.column;
    if (region.columns > 0) finish(epilogue, s.sums + region.column, s.sums_stride, region);
  }
  s.finish = nullptr;
}

}  // namespace

bool depthwise_convolution(const Convolution& c, const Epilogue& epilogue, const Threads& threads) {
  const Filter& f = c.filter;
  if (f.inputs != 1 || f.outputs != 1 || c.width.stride > (c.width.dilation == 1 ? 2 : 1) ||
      c.height.kernel > kMostTaps || rounding_for(c.input_dtype, f.compute) != Dtype::f32) {
    return false;
  }
  const int64_t phases = min(c.width.dilation, c.width.output);
  const int64_t outputs = ceil_div(c.width.output, c.width.dilation);
  const bool sevens = round_up(outputs, 7) < round_up(outputs, 8);
  Plan plan = {nullptr, sevens ? 7 : kMostOutputs, 0};
  plan.columns = (plan.outputs - 1) * c.width.stride + c.width.kernel;
  with_dtype(c.input_dtype, [&](auto dtype) {
    constexpr Dtype kDtype = decltype(dtype)::kDtype;
    plan.kernel = sevens ? sweep_for<kDtype, 7>(c.width) : sweep_for<kDtype, 8>(c.width);
  });
  if (!plan.kernel) return false;

  const int64_t rows = c.batch * c.height.output;
  const int64_t padded = round_up(f.groups, kLanes);
  const int workers =
      workers_for(threads, double(rows) * c.width.output * padded / kLanes * (f.taps + 8));
  // A small image has too few rows for many workers, so its channels are cut too, in whole lines.
  const int64_t slices = rows >= 2 * workers ? 1 : ceil_div(2 * workers, rows);
  const int64_t slice = round_up(ceil_div(f.groups, slices), 32);
  parallel(threads, workers, rows * ceil_div(f.groups, slice), [&](Tasks& tasks) {
    Sweep sweep;
    sweep.taps = f.taps;
    sweep.sums_stride = padded;
    char* zeros;
    carve_scratch([&](const auto& take) {
      take(zeros, padded * sizeof(float));
      take(sweep.sums, kMostOutputs * padded * sizeof(float));
    });
    __builtin_memset(zeros, 0, padded * sizeof(float));
    for (int64_t task; (task = tasks.next()) >= 0;) {
      const int64_t first = task / rows * slice;
      Convolution part = c;
      part.input = element(c.input, c.input_dtype, first);
      part.packed = static_cast<const float*>(c.packed) + first * f.taps;
      sweep.channels = min(slice, f.groups - first);
      for (int64_t phase = 0; phase < phases; ++phase)
        run_row(part, from_channel(epilogue, first), plan, task % rows, phase, zeros, sweep);
    }
  });
  return true;
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
