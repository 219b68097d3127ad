// Compares convolutions, linear layers and products of seeded random shapes with plain loops, on
// every target that this machine runs.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <random>
#include <vector>

#include "cpu/isa.h"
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

// `run` gets an epilogue that adds a shift and applies ReLU.
bool agrees(const Kernels& k, int64_t rows, int64_t columns,
            const std::function<void(const Epilogue&)>& run,
            const std::function<double(int64_t, int64_t)>& sum) {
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
  return error <= 2e-5 * largest;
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
  const auto linear = [&](const Epilogue& e) {
    k.linear({{left.data, dtype, left.row_stride},
              {right.data, dtype, right.column_stride},
              rows,
              inner,
              columns,
              dtype},
             e, kThreads);
  };
  const bool is_linear = left.column_stride == 1 && right.row_stride == 1;
  return agrees(k, rows, columns, product, sum) &&
         (!is_linear || agrees(k, rows, columns, linear, sum));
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
  const Convolution c = {input.bytes.data(), dtype, batch, image, height, width, f,
                         packed.data(),      true};
  return agrees(
      k, batch * height.output * width.output, f.groups * f.outputs,
      [&](const Epilogue& e) { k.convolution(c, e, kThreads); }, sum);
}

}  // namespace

int main(int count, char** arguments) {
  const int seeds = count > 1 ? std::atoi(arguments[1]) : 150;
  int failures = 0;
  for (const Target& target : targets()) {
    if (!target.supported) continue;
    for (int seed = 0; seed < seeds; ++seed) {
      generator.seed(seed);
      const auto dtype = static_cast<Dtype>(seed % 3);
      if (check_products(*target.kernels, dtype) && check_convolution(*target.kernels, dtype))
        continue;
      std::printf("%s is wrong for seed %d\n", target.name, seed);
      ++failures;
    }
    std::printf("%s: %d seeds run\n", target.name, seeds);
  }
  return failures > 0;
}
