// Convolution whose groups are narrower than a vector, in any geometry.
//
// A task walks down a strip of one image. Each input row is copied once, padded and as floats, into
// a ring of as many lines as the kernel is tall; the inner loop then has no edge cases.
// Output channels lie in the lanes. A line has one plane for each vector of them and each input
// channel of a group, in which every lane holds that input channel of its own group.

#include "cpu/kernels/drivers.h"
#include "cpu/kernels/isa/partition.h"
#include "cpu/kernels/matmul/epilogue.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// Outputs in registers at once: 7 or 8, whichever divides the row better.
constexpr int kMostOutputs = 8;
constexpr int64_t kStripColumns = 112;

// One output row of one vector of channels.
struct Sweep {
  const float* const* lines;  // per kernel row, [plane][column][lane]
  int64_t offset;             // of this vector of channels in a line
  const float* weights;       // [plane][tap][lane]
  int64_t planes;
  int64_t plane_floats;
  int64_t kernel_height;
  const Axis* width;
  int64_t outputs;
  float* sums;
  int64_t sums_stride;
};

// A `kWidth` of 0 stands for any kernel width, stride and dilation.
template <int kWidth, int kStride, int kOutputs>
void sweep(const Sweep& shared) {
  const Sweep s = shared;
  const Axis axis = *s.width;
  for (int64_t x = 0; x < s.outputs; x += kOutputs) {
    Vec sums[kOutputs];
    INTEL_EXT_UNROLL
    for (int i = 0; i < kOutputs; ++i) sums[i] = Vec{};
    const float* weights = s.weights;
    int64_t offset = s.offset + x * axis.stride * kLanes;
    for (int64_t n = s.planes * s.kernel_height, y = 0; n > 0;
         --n, weights += axis.kernel * kLanes) {
      const float* line = s.lines[y] + offset;
      if (++y == s.kernel_height) {
        y = 0;
        offset += s.plane_floats;
      }
      if constexpr (kWidth > 0) {
        Vec w[kWidth];
        INTEL_EXT_UNROLL
        for (int tap = 0; tap < kWidth; ++tap) w[tap] = load(weights + tap * kLanes);
        // Each input is loaded once and serves every output whose window holds it.
        INTEL_EXT_UNROLL
        for (int column = 0; column < (kOutputs - 1) * kStride + kWidth; ++column) {
          const Vec input = load(line + column * kLanes);
          INTEL_EXT_UNROLL
          for (int i = 0; i < kOutputs; ++i) {
            const int tap = column - i * kStride;
            if (tap >= 0 && tap < kWidth) sums[i] += input * w[tap];
          }
        }
      } else {
        for (int64_t tap = 0; tap < axis.kernel; ++tap) {
          const Vec w = load(weights + tap * kLanes);
          INTEL_EXT_UNROLL
          for (int i = 0; i < kOutputs; ++i) {
            sums[i] += load(line + (i * axis.stride + tap * axis.dilation) * kLanes) * w;
          }
        }
      }
    }
    INTEL_EXT_UNROLL
    for (int i = 0; i < kOutputs; ++i) store(s.sums + (x + i) * s.sums_stride, sums[i]);
  }
}

using SweepKernel = void (*)(const Sweep&);

template <int kOutputs>
SweepKernel sweep_for(const Axis& a) {
  if (a.dilation == 1 && a.stride <= 2 && a.kernel == 3) {
    return a.stride == 1 ? sweep<3, 1, kOutputs> : sweep<3, 2, kOutputs>;
  }
  return sweep<0, 0, kOutputs>;
}

struct Plan {
  Plan(const Convolution& c, const Threads& threads) {
    const int64_t all_vectors = ceil_div(c.filter.groups * c.filter.outputs, kLanes);
    workers = workers_for(threads, double(c.batch) * c.height.output * c.width.output *
                                       all_vectors * (c.filter.inputs * c.filter.taps + 12));
    columns = even_piece(c.width.output, kStripColumns);
    const bool sevens = round_up(columns, 7) < round_up(columns, 8);
    kernel = sevens ? sweep_for<7>(c.width) : sweep_for<8>(c.width);
    padded_columns = round_up(columns, sevens ? 7 : kMostOutputs);
    // An odd count of vectors keeps the planes of a line in different cache sets.
    plane =
        ((padded_columns - 1) * c.width.stride + (c.width.kernel - 1) * c.width.dilation + 1) | 1;
    // The ring should fit in L1, but a strip under 128 channels reads memory in pieces too short
    // for the hardware prefetcher.
    const int64_t ring_vectors =
        (24 << 10) / (c.height.kernel * c.filter.inputs * plane * kVectorBytes);
    vectors = even_piece(all_vectors, max(ring_vectors, ceil_div(128 / kLanes, c.filter.inputs)));
    deep = ceil_div(all_vectors, vectors);
    across = ceil_div(c.width.output, columns);
    const int64_t strips = c.batch * across * deep;
    const int64_t bands = workers == 1 ? 1 : ceil_div(4 * workers, strips);
    rows = even_piece(c.height.output, max(7, ceil_div(c.height.output, bands)));
    down = ceil_div(c.height.output, rows);
  }

  int workers;
  SweepKernel kernel;
  int64_t columns, padded_columns, rows, vectors;  // of a task
  int64_t across, down, deep;                      // tasks
  int64_t plane;                                   // input columns in a line
};

// Copies into `line` what `outputs` channels read of the input columns from `first` on.
void fill_line(const Convolution& c, const char* row, int64_t first, int64_t outputs, int64_t plane,
               float* line) {
  const int64_t begin = clamp(-first, 0, plane);
  const int64_t end = clamp(c.width.input - first, begin, plane);
  const int64_t stride = c.width.input_stride;
  const int32_t inputs = c.filter.inputs;
  const int shift = __builtin_ctzll(c.filter.outputs);
  const int64_t channels = (outputs >> shift) * inputs;
  const int64_t per_vector = (kLanes >> shift) * inputs;
  const Ints group_start = (lane_numbers() >> shift) * inputs;
  const Dtype rounding = rounding_for(c.input_dtype, c.filter.compute);
  with_dtype(c.input_dtype, [=](auto dtype) {
    for (int64_t x = begin; x < end; ++x) {
      const char* pixel = element(row, dtype, (first + x) * stride);
      float* to = line + x * kLanes;
      for (int64_t j = 0; j < channels; j += per_vector) {
        const Vec v = round_to(load(element(pixel, dtype, j), dtype, channels - j), rounding);
        if (shift == 0) {
          store(to, v);
          to += plane * kLanes;
          continue;
        }
        for (int32_t i = 0; i < inputs; ++i, to += plane * kLanes)
          store(to, pick_lanes(v, group_start + i));
      }
    }
  });
  for (int64_t n = ceil_div(outputs, kLanes) * inputs; n > 0; --n, line += plane * kLanes) {
    for (int64_t x = 0; x < begin; ++x) store(line + x * kLanes, Vec{});
    for (int64_t x = end; x < plane; ++x) store(line + x * kLanes, Vec{});
  }
}

void run_task(const Convolution& c, const Epilogue& epilogue, const Plan& plan, int64_t task) {
  const Axis& height = c.height;
  const int64_t inputs = c.filter.inputs;
  const int64_t channel = task % plan.deep * plan.vectors * kLanes;
  const int64_t channels = min(plan.vectors * kLanes, c.filter.groups * c.filter.outputs - channel);
  const int64_t x = task / plan.deep % plan.across * plan.columns;
  const int64_t columns = min(plan.columns, c.width.output - x);
  const int64_t first_row = task / (plan.deep * plan.across) % plan.down * plan.rows;
  const int64_t image = task / (plan.deep * plan.across * plan.down);

  const int64_t sums_stride = plan.vectors * kLanes;
  const int64_t line_floats = plan.plane * inputs * sums_stride;
  const int64_t floats = height.kernel * line_floats + plan.padded_columns * sums_stride;
  float* ring = reinterpret_cast<float*>(scratch(floats * sizeof(float) + height.kernel * 16));
  float* sums = ring + height.kernel * line_floats;
  const float** lines = reinterpret_cast<const float**>(ring + floats);
  int64_t* held = reinterpret_cast<int64_t*>(lines + height.kernel);  // each slot's padded row
  for (int64_t slot = 0; slot < height.kernel; ++slot) held[slot] = -1;

  const Finish finish = finish_for(epilogue);
  for (int64_t y = first_row; y < min(first_row + plan.rows, height.output); ++y) {
    int64_t slot = y * height.stride / height.dilation % height.kernel;
    for (int64_t tap = 0; tap < height.kernel;
         ++tap, slot = slot + 1 < height.kernel ? slot + 1 : 0) {
      const int64_t padded_row = y * height.stride + tap * height.dilation;
      float* line = ring + slot * line_floats;
      lines[tap] = line;
      if (held[slot] == padded_row) continue;
      held[slot] = padded_row;
      const int64_t row = padded_row - height.padding;
      if (row < 0 || row >= height.input) {
        __builtin_memset(line, 0, line_floats * sizeof(float));
      } else {
        const int64_t start = image * c.batch_stride + row * height.input_stride +
                              channel / c.filter.outputs * inputs;
        fill_line(c, element(c.input, c.input_dtype, start), x * c.width.stride - c.width.padding,
                  channels, plan.plane, line);
      }
    }
    const Region region = {(image * height.output + y) * c.width.output + x, channel, columns,
                           channels};
    for (int64_t j = 0; j < channels; j += kLanes) {
      const float* weights =
          static_cast<const float*>(c.packed) + (channel + j) * inputs * c.filter.taps;
      plan.kernel({lines, j * inputs * plan.plane, weights, inputs, plan.plane * kLanes,
                   height.kernel, &c.width, columns, sums + j, sums_stride});
    }
    finish(epilogue, sums, sums_stride, region);
  }
}

}  // namespace

void narrow_convolution(const Convolution& c, const Epilogue& epilogue, const Threads& threads) {
  const Plan plan(c, threads);
  parallel(threads, plan.workers, c.batch * plan.down * plan.across * plan.deep, [&](Tasks& tasks) {
    for (int64_t task; (task = tasks.next()) >= 0;) run_task(c, epilogue, plan, task);
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
