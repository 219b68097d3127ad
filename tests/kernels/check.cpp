// Compares float and quantized layers and products of seeded random shapes with plain loops, on
// every target that this machine runs.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <random>
#include <vector>

#include "cpu/gradients.h"
#include "cpu/isa.h"
#include "cpu/quantized.h"
#include "cpu/table.h"

using namespace intel_ext::cpu;

namespace {

std::mt19937 generator;

int64_t pick(int64_t low, int64_t high) { return low + generator() % (high - low + 1); }

// Three workers, one after another.
const Threads kThreads = {3, [](int workers, void (*work)(void*, int), void* context) {
                            for (int worker = 0; worker < workers; ++worker) work(context, worker);
                          }};

// Sixteenths, which every dtype holds exactly.
struct Operand {
  Operand(const Kernels& k, int64_t count, Dtype dtype)
      : values(count), bytes(count * (dtype == Dtype::f32 ? 4 : 2)) {
    for (float& value : values) value = pick(-16, 16) / 16.f;
    k.convert(bytes.data(), dtype, values.data(), Dtype::f32, count, dtype);
  }
  std::vector<float> values;
  std::vector<char> bytes;
};

// Of the largest sum, for 16-bit integers: one rounding to bf16.
constexpr double kIntegerTolerance = 0x1p-8;

// `run` gets an epilogue that adds a shift and applies ReLU.
bool agrees(const Kernels& k, int64_t rows, int64_t columns,
            const std::function<void(const Epilogue&)>& run,
            const std::function<double(int64_t, int64_t)>& sum, double tolerance = 2e-5) {
  const std::vector<float> scale(columns + kChannelPadding, 1);
  const Operand shift(k, columns + kChannelPadding, Dtype::f32);
  std::vector<float> out(rows * columns, NAN);
  Epilogue e;
  e.scale = scale.data();
  e.shift = shift.values.data();
  e.activation = Activation::clamp;
  e.beta = INFINITY;
  e.out = {out.data(), Dtype::f32, columns};
  run(e);
  double largest = 1, error = 0;
  for (int64_t i = 0; i < rows * columns; ++i) {
    const double exact = std::max(0.0, sum(i / columns, i % columns) + shift.values[i % columns]);
    if (std::isnan(out[i])) return false;
    largest = std::max(largest, exact);
    error = std::max(error, std::abs(out[i] - exact));
  }
  return error <= tolerance * largest;
}

bool check_products(const Kernels& k, Dtype dtype) {
  const int64_t rows = pick(1, pick(0, 1) ? 9 : 90), inner = pick(1, 500), columns = pick(1, 70);
  const Operand a(k, rows * inner, dtype), b(k, inner * columns, dtype);
  const Matrices left =
      pick(0, 1) ? Matrices{a.bytes.data(), 0, inner, 1} : Matrices{a.bytes.data(), 0, 1, rows};
  const Matrices right =
      pick(0, 1) ? Matrices{b.bytes.data(), 0, columns, 1} : Matrices{b.bytes.data(), 0, 1, inner};
  const auto sum = [&](int64_t i, int64_t j) {
    double total = 0;
    for (int64_t n = 0; n < inner; ++n) {
      total += a.values[i * left.row_stride + n * left.column_stride] *
               b.values[n * right.row_stride + j * right.column_stride];
    }
    return total;
  };
  const auto product = [&](const Epilogue& e) {
    k.product({left, right, dtype, 1, rows, inner, columns}, e, kThreads);
  };
  Method method = Method::direct;
  const auto linear = [&](const Epilogue& e) {
    k.linear({{left.data, dtype, left.row_stride},
              {right.data, dtype, right.column_stride},
              rows,
              inner,
              columns,
              dtype,
              method},
             e, kThreads);
  };
  const bool is_linear = left.column_stride == 1 && right.row_stride == 1;
  if (!agrees(k, rows, columns, product, sum)) return false;
  if (!is_linear) return true;
  if (!agrees(k, rows, columns, linear, sum)) return false;
  method = k.choose_for_linear({{}, {}, rows, inner, columns, dtype}, Scaling::forced);
  return method == Method::direct || agrees(k, rows, columns, linear, sum, kIntegerTolerance);
}

// `level(output, input)` in the stored form.
std::vector<uint8_t> in_panels(int64_t groups, int64_t outputs, int64_t inputs, int bits,
                               const std::function<int(int64_t, int64_t)>& level) {
  const int64_t panels = (outputs + 15) / 16, quads = (inputs + 31) / 32 * bits;
  std::vector<uint8_t> bytes(groups * panels * quads * 64);
  for (int64_t o = 0; o < groups * outputs; ++o) {
    const int64_t panel = o / outputs * panels + o % outputs / 16;
    for (int64_t i = 0; i < inputs; ++i) {
      bytes[(panel * quads + i / 4 * bits / 8) * 64 + o % outputs % 16 * 4 + i % 4] |=
          level(o, i) * (bits == 4 && i / 4 % 2 ? 16 : 1);
    }
  }
  return bytes;
}

bool check_weight_only(const Kernels& k, Dtype dtype) {
  const int64_t rows = pick(1, pick(0, 1) ? 3 : 70), inputs = pick(1, 300), outputs = pick(1, 70);
  const int bits = pick(0, 1) ? 4 : 8;
  // Each block starts with the largest level, and so rounding changes nothing.
  if (bits == 8) dtype = Dtype::f32;
  Operand input(k, rows * inputs, dtype);
  for (int64_t i = 0; i < rows * inputs; ++i) {
    if (i % inputs % kBlockInputs == 0) input.values[i] = bits == 4 ? 127 / 16.f : 32767 / 4096.f;
  }
  k.convert(input.bytes.data(), dtype, input.values.data(), Dtype::f32, rows * inputs, dtype);
  std::vector<int> levels(outputs * inputs);
  for (int& level : levels) level = bits == 4 ? pick(0, 15) : pick(-128, 127);
  const auto weight = in_panels(1, outputs, inputs, bits,
                                [&](int64_t o, int64_t i) { return levels[o * inputs + i]; });
  const int64_t size = 32 * pick(1, 3), groups = (inputs + size - 1) / size;
  const Dtype scale_dtype = pick(0, 1) ? Dtype::bf16 : Dtype::f16;
  const Operand scales(k, (outputs + 15) / 16 * groups * 16, scale_dtype);
  std::vector<uint8_t> zeros(scales.values.size());
  for (uint8_t& zero : zeros) zero = bits == 4 ? pick(0, 15) : 0;

  const auto sum = [&](int64_t row, int64_t o) {
    double total = 0;
    for (int64_t i = 0; i < inputs; ++i) {
      const int64_t group = (o / 16 * groups + i / size) * 16 + o % 16;
      total += double(input.values[row * inputs + i]) * (levels[o * inputs + i] - zeros[group]) *
               scales.values[group];
    }
    return total;
  };
  const WeightOnlyLinear l = {{input.bytes.data(), dtype, inputs},
                              rows,
                              inputs,
                              outputs,
                              weight.data(),
                              bits,
                              reinterpret_cast<const uint16_t*>(scales.bytes.data()),
                              scale_dtype,
                              zeros.data(),
                              size,
                              pick(0, 3) > 0};
  return agrees(
      k, rows, outputs, [&](const Epilogue& e) { k.weight_only_linear({1, &l, &e}, kThreads); },
      sum);
}

// The float convolution `c`, on bytes.
void run_on_bytes(const Kernels& k, const Convolution& c, const Operand& input,
                  const Operand& weight, const Epilogue& e) {
  const Filter& f = c.filter;
  const int64_t count = input.values.size(), channels = f.groups * f.outputs;
  const Grid grid = {1 / 16.f, float(pick(16, 239))};
  std::vector<uint8_t> bytes(count);
  k.round_to_bytes(
      {{c.input, c.input_dtype, 0}, 1, count, nullptr, bytes.data(), 0, &grid, nullptr}, kThreads);
  const int steps = pick(0, 1) ? 16 : 112;  // with headroom, or without
  const auto levels =
      in_panels(f.groups, f.outputs, f.taps * f.inputs, 8, [&](int64_t o, int64_t i) {
        return int(weight.values[(o * f.inputs + i % f.inputs) * f.taps + i / f.inputs] * steps);
      });
  const IntegerWeight w = {reinterpret_cast<const int8_t*>(levels.data()), f.groups, f.outputs,
                           f.taps * f.inputs};
  std::vector<Survey> survey(1 + channels);
  k.survey(w, survey.data());
  const std::vector<float> scales(channels, 1.f / steps);
  k.integer_convolution({bytes.data(), c.batch, c.batch_stride, c.height, c.width, w, survey.data(),
                         scales.data(), &grid, nullptr, nullptr, nullptr},
                        e, kThreads);
}

Axis random_axis(bool is_winograds, int64_t input_stride) {
  Axis a = {0, pick(1, 12), pick(1, 5), pick(1, 2), pick(0, 2), pick(1, 2), input_stride};
  if (is_winograds) a = {0, pick(8, 14), 3, 1, 1, 1, input_stride};
  a.input = std::max<int64_t>(
      1, (a.output - 1) * a.stride + (a.kernel - 1) * a.dilation + 1 - 2 * a.padding);
  return a;
}

bool check_convolution(const Kernels& k, Dtype dtype) {
  const int64_t kind = pick(0, 3), batch = pick(1, 2);
  Filter f = kind == 0   ? Filter{1, pick(1, 30), pick(1, 50), 0, dtype}
             : kind == 1 ? Filter{1, pick(40, 50), pick(40, 50), 0, dtype}
             : kind == 2 ? Filter{pick(2, 40), 1, 1, 0, dtype}
                         : Filter{pick(2, 5), pick(1, 4), pick(1, 8), 0, dtype};
  const Axis width = random_axis(kind == 1, f.groups * f.inputs);
  const Axis height = random_axis(kind == 1, width.input * width.input_stride);
  const int64_t image = height.input * height.input_stride;
  f.taps = height.kernel * width.kernel;
  const Operand input(k, batch * image, dtype),
      weight(k, f.groups * f.outputs * f.inputs * f.taps, dtype);
  std::vector<char> packed(k.packed_bytes(f));
  k.pack(f, {weight.bytes.data(), dtype, false}, packed.data(), kThreads);

  const auto sum = [&](int64_t pixel, int64_t output) {
    double total = 0;
    for (int64_t tap = 0; tap < f.taps; ++tap) {
      const int64_t y = pixel / width.output % height.output * height.stride - height.padding +
                        tap / width.kernel * height.dilation;
      const int64_t x =
          pixel % width.output * width.stride - width.padding + tap % width.kernel * width.dilation;
      if (y < 0 || y >= height.input || x < 0 || x >= width.input) continue;
      const int64_t first = pixel / (height.output * width.output) * image +
                            y * height.input_stride + x * width.input_stride +
                            output / f.outputs * f.inputs;
      for (int64_t c = 0; c < f.inputs; ++c)
        total += input.values[first + c] * weight.values[(output * f.inputs + c) * f.taps + tap];
    }
    return total;
  };
  Convolution c = {input.bytes.data(), dtype, batch, image, height, width, f, packed.data(), true};
  const bool on_bytes = pick(0, 2) == 0;
  const auto run = [&](const Epilogue& e) {
    on_bytes ? run_on_bytes(k, c, input, weight, e) : (void)k.convolution(c, e, kThreads);
  };
  const int64_t pixels = batch * height.output * width.output;
  if (!agrees(k, pixels, f.groups * f.outputs, run, sum)) return false;

  c.method = k.choose_for_convolution(c, Scaling::forced);
  if (on_bytes || c.method == Method::direct) return true;
  std::vector<float> scaled(k.scaled_bytes(f, c.method) / sizeof(float));
  c.scaled = scaled.data();
  return !k.scale_weights(f, c.method, packed.data(), scaled.data(), kThreads) ||
         agrees(k, pixels, f.outputs, run, sum, kIntegerTolerance);
}

// Of a 3x3 layer with one pixel of padding, at some of its weights.
bool check_weight_gradient(const Kernels& k, Dtype dtype) {
  const Filter f = {1, pick(16, pick(0, 9) ? 40 : 150), pick(16, pick(0, 9) ? 40 : 150), 9, dtype};
  const int64_t height = pick(8, 14), width = pick(8, 30), pixels = height * width;
  const Operand input(k, pixels * f.inputs, dtype), gradient(k, pixels * f.outputs, dtype);
  const Convolution c = {input.bytes.data(),
                         dtype,
                         1,
                         0,
                         {height, height, 3, 1, 1, 1, width * f.inputs},
                         {width, width, 3, 1, 1, 1, f.inputs},
                         f,
                         nullptr,
                         true};
  const int64_t pieces = pick(1, 2), weights = f.outputs * f.taps * f.inputs;
  std::vector<float> out(pieces * weights, NAN);
  if (!k.weight_gradient({c, gradient.bytes.data(), pieces, out.data()}, kThreads)) return false;
  double largest = 0, error = 0;
  for (int64_t i = weights - 1; i >= 0; i -= 37) {
    const int64_t tap = i / f.inputs % f.taps, output = i / f.inputs / f.taps;
    double exact = 0, ours = 0;
    for (int64_t pixel = 0; pixel < pixels; ++pixel) {
      const int64_t y = pixel / width + tap / 3 - 1, x = pixel % width + tap % 3 - 1;
      if (y < 0 || y >= height || x < 0 || x >= width) continue;
      exact += gradient.values[pixel * f.outputs + output] *
               input.values[(y * width + x) * f.inputs + i % f.inputs];
    }
    for (int64_t piece = 0; piece < pieces; ++piece) ours += out[piece * weights + i];
    if (std::isnan(ours)) return false;
    largest = std::max(largest, std::abs(exact));
    error = std::max(error, std::abs(ours - exact));
  }
  return error <= 2e-5 * largest;
}

}  // namespace

int main(int count, char** arguments) {
  const int seeds = count > 1 ? std::atoi(arguments[1]) : 200;
  int failures = 0;
  for (const Target& target : targets()) {
    if (!target.supported) continue;
    for (int seed = 0; seed < seeds; ++seed) {
      generator.seed(seed);
      const auto dtype = static_cast<Dtype>(seed % 3);
      const Kernels& k = *target.kernels;
      if (check_products(k, dtype) && check_convolution(k, dtype) && check_weight_only(k, dtype) &&
          check_weight_gradient(k, dtype)) {
        continue;
      }
      std::printf("%s is wrong for seed %d\n", target.name, seed);
      ++failures;
    }
    std::printf("%s: %d seeds run\n", target.name, seeds);
  }
  return failures > 0;
}
