// An int8 layer of any geometry. A task is one block of pixels times one strip of outputs.
//
// Each pixel's window is first copied out as one row. On bytes that costs a few percent, and leaves
// the tile a plain matrix product.

#include "cpu/kernels/conv/geometry.h"
#include "cpu/kernels/matmul/integer_tile.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// A block's sums then fill most of L1. The fewest keep the weights' traffic under a byte a cycle.
constexpr int64_t kMostPixels = 96;
constexpr int64_t kFewestPixels = 48;
// A multiple of every tile's height.
constexpr int64_t kPixelUnit = 12;
constexpr int64_t kCopyBytes = 32;

struct Plan {
  Plan(const IntegerConvolution& c, const Threads& threads)
      : pixels(c.batch * c.height.output * c.width.output),
        strips(ceil_div(c.weight.outputs, kIntegerStrip)) {
    const int64_t row = c.width.input * c.width.input_stride;
    in_place = is_pointwise(c.height) && is_pointwise(c.width) && c.weight.length % kOctet == 0 &&
               (c.height.input == 1 || c.height.input_stride == row) &&
               (c.batch == 1 || c.batch_stride == c.height.input * row);
    // An odd number of cache lines keeps a tile's rows in different sets.
    row_bytes = (ceil_div(c.weight.length, kCacheLine) | 1) * kCacheLine;
    const double vectors = double(c.weight.groups) * ceil_div(c.weight.outputs, kLanes);
    workers = workers_for(threads, vectors * (c.weight.length / 4 + 4) * (pixels + 8));
    const int64_t most = clamp(l2_bytes() / 2 / row_bytes, kFewestPixels, kMostPixels);
    int64_t count = ceil_div(pixels, most + kPixelUnit);
    // With four tasks a worker, none idles for long at the end.
    if (workers > 1) count = max(count, ceil_div(4 * workers, strips * c.weight.groups));
    if (count > 1) count = round_up(count, min(count, workers));
    block_pixels = round_up(ceil_div(pixels, count), kPixelUnit);
    blocks = ceil_div(pixels, block_pixels);
  }

  int64_t pixels;
  int64_t strips;
  bool in_place;
  int64_t row_bytes;
  int workers;
  int64_t block_pixels;
  int64_t blocks;
};

// May read and write up to kCopyBytes too many.
INTEL_EXT_INLINE void copy_roughly(uint8_t* to, const uint8_t* from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCopyBytes)
    __builtin_memcpy(to + at, from + at, kCopyBytes);
}

// Writes each pixel's window as [row][column][channel], with the grid's zero for padding.
void copy_windows(const IntegerConvolution& shared, Span pixels, int64_t group, uint8_t* rows,
                  int64_t row_bytes) {
  const IntegerConvolution c = shared;
  const Axis &down = c.height, &across = c.width;
  const int64_t channels = c.weight.length / (down.kernel * across.kernel);
  const int64_t line = across.kernel * channels;
  const bool adjacent =
      across.kernel == 1 || (across.dilation == 1 && across.input_stride == channels);
  const int64_t input_bytes = (c.batch - 1) * c.batch_stride +
                              (down.input - 1) * down.input_stride +
                              (across.input - 1) * across.input_stride + c.weight.groups * channels;
  const auto copy = [&](uint8_t* to, int64_t from, int64_t bytes) INTEL_EXT_ALWAYS {
    if (from + bytes + kCopyBytes <= input_bytes) return copy_roughly(to, c.input + from, bytes);
    __builtin_memcpy(to, c.input + from, bytes);
  };
  const int zero = c.outliers ? 0 : static_cast<int>(c.grid->zero);

  int64_t x = pixels.first % across.output, y = pixels.first / across.output % down.output;
  int64_t image = pixels.first / across.output / down.output;
  for (int64_t n = 0; n < pixels.count; ++n) {
    uint8_t* to = rows + n * row_bytes;
    const int64_t left = x * across.stride - across.padding;
    const bool whole = adjacent && left >= 0 && left + across.kernel <= across.input;
    for (int64_t i = 0; i < down.kernel; ++i, to += line) {
      const int64_t row = y * down.stride - down.padding + i * down.dilation;
      if (row < 0 || row >= down.input) {
        __builtin_memset(to, zero, line);
        continue;
      }
      const int64_t start = image * c.batch_stride + row * down.input_stride + group * channels;
      if (whole) {
        copy(to, start + left * across.input_stride, line);
        continue;
      }
      for (int64_t j = 0; j < across.kernel; ++j) {
        const int64_t column = left + j * across.dilation;
        if (column < 0 || column >= across.input) {
          __builtin_memset(to + j * channels, zero, channels);
        } else {
          copy(to + j * channels, start + column * across.input_stride, channels);
        }
      }
    }
    // The last octet is filled up with zeros, whatever the weight has there.
    __builtin_memset(to, 0, kOctet);
    if (++x == across.output) x = 0, ++y;
    if (y == down.output) y = 0, ++image;
  }
}

// Starts the region's output and residuals on their way into the cache.
void prefetch_results(const IntegerConvolution& c, Epilogue e, const Region& r) {
  const auto bytes = [&](const void* data, int64_t stride) {
    for (int64_t i = 0; i < r.rows; ++i)
      __builtin_prefetch(static_cast<const char*>(data) + (r.row + i) * stride + r.column, 0, 2);
  };
  if (c.before_grid) bytes(e.before.data, e.before.stride), e.before = {};
  if (c.out_grid) bytes(e.out.data, e.out.stride), e.out = {};
  prefetch_region(e, r);
}

void take_sums(const IntegerConvolution& c, const Region& r, int32_t* sums) {
  const int64_t channels = c.weight.groups * c.weight.outputs;
  for (int64_t i = 0; i < r.rows; ++i) {
    const float* from = c.sums + (r.row + i) * channels + r.column;
    for (int64_t j = 0; j < r.columns; j += kLanes) {
      const Vec sum = load(from + j, Dtype::f32, r.columns - j);
      const Ints whole =
          absolute(sum) < 0x1p22f ? to_nearest(sum) : __builtin_convertvector(sum, Ints);
      store(sums + i * kIntegerStrip + j, (Vec)whole);
    }
  }
}

}  // namespace

void integer_convolution(const IntegerConvolution& c, const Epilogue& epilogue,
                         const Threads& threads) {
  const Plan plan(c, threads);
  const IntegerWeight& w = c.weight;
  const bool copies = !plan.in_place && !c.sums;
  parallel(threads, plan.workers, plan.blocks * w.groups * plan.strips, [&](Tasks& tasks) {
    int32_t* sums;
    float* spare;
    uint8_t* windows;
    carve_scratch([&](const auto& take) {
      take(sums, plan.block_pixels * kIntegerStrip * sizeof(int32_t));
      take(spare, plan.block_pixels * kIntegerStrip * sizeof(float));
      take(windows, copies ? plan.block_pixels * plan.row_bytes + kCopyBytes : 0);
    });
    for (int64_t task, copied = -1; (task = tasks.next()) >= 0;) {
      const int64_t patch = task / plan.strips, group = patch % w.groups;
      const int64_t first = patch / w.groups * plan.block_pixels;
      const int64_t column = task % plan.strips * kIntegerStrip;
      const Region region = {first, group * w.outputs + column,
                             min(plan.block_pixels, plan.pixels - first),
                             min(kIntegerStrip, w.outputs - column)};
      if (copies && patch != copied) {
        copy_windows(c, {first, region.rows}, group, windows, plan.row_bytes);
        copied = patch;
      }
      prefetch_results(c, epilogue, region);
      if (c.sums) {
        take_sums(c, region, sums);
      } else {
        const int64_t stride = c.width.input_stride;
        multiply({copies ? windows : c.input + first * stride + group * w.length,
                  copies ? plan.row_bytes : stride, region.rows, &w,
                  group * ceil_div(w.outputs, kPanelOutputs) + column / kPanelOutputs,
                  ceil_div(region.columns, kPanelOutputs), c.survey->has_headroom != 0, sums});
      }
      finish_integers(c, epilogue, region, sums, spare);
    }
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
