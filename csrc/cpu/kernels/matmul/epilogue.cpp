#include "cpu/kernels/matmul/epilogue.h"

#include "cpu/kernels/isa/activations.h"
#include "cpu/kernels/isa/copy.h"
#include "cpu/kernels/isa/partition.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// With `kResiduals` false the loop holds no test for them: most layers have none.
template <Activation kKind, Dtype kOut, bool kResiduals>
void finish(const Epilogue& shared, const float* sums, int64_t stride, const Region& area) {
  // Copies, since a store through `out` could otherwise change them for all the compiler knows.
  const Epilogue e = shared;
  const Region region = area;
  const Vec alpha = splat(e.alpha);
  const Vec beta = splat(e.beta);
  const auto rows = [&]<int kRows>(int64_t first) INTEL_EXT_ALWAYS {
    const int64_t row = region.row + first;
    char* out = element(e.out.data, kOut, row * e.out.stride + region.column);
    const auto vector = [&](int64_t j, int64_t count) INTEL_EXT_ALWAYS {
      const int64_t column = region.column + j;
      Vec ys[kRows][1];
      const Vec scale = load(e.scale + column), shift = load(e.shift + column);
      const float* from = sums + first * stride + j;
      INTEL_EXT_EACH_SUM(ys, sum = load(from + i * stride) * scale + shift);
      if (kResiduals && e.before.data)
        ys[0][0] += load(element(e.before, row, column), e.before.dtype, count);
      const Vec slope = kKind == Activation::prelu ? load(e.slope + column) : alpha;
      INTEL_EXT_EACH_SUM(ys, sum = activate<kKind>(sum, slope, beta));
      if (kResiduals && e.after.data) {
        const Vec after = load(element(e.after, row, column), e.after.dtype, count);
        ys[0][0] = e.multiply_after ? ys[0][0] * after : ys[0][0] + after;
      }
      char* to = element(out, kOut, j);
      INTEL_EXT_EACH_SUM(ys, store(element(to, kOut, i * e.out.stride), sum, kOut, count));
    };
    int64_t j = 0;
    for (; j + kLanes <= region.columns; j += kLanes) vector(j, kLanes);
    if (j < region.columns) vector(j, region.columns - j);
  };
  int64_t i = 0;
  // An exponential is one long chain. Four side by side fill the pipes that one leaves idle.
  if constexpr (!kResiduals && kKind >= Activation::gelu && kKind <= Activation::silu) {
    for (; i + 4 <= region.rows; i += 4) rows.template operator()<4>(i);
  }
  for (; i < region.rows; ++i) rows.template operator()<1>(i);
}

}  // namespace

Finish finish_for(const Epilogue& e) {
  Finish chosen = nullptr;
  with_activation(e.activation, [&]<Activation kKind>() {
    with_dtype(e.out.dtype, [&](auto out) {
      constexpr Dtype kOut = decltype(out)();
      chosen =
          e.before.data || e.after.data ? finish<kKind, kOut, true> : finish<kKind, kOut, false>;
    });
  });
  return chosen;
}

void epilogue(const Rows& sums, int64_t rows, int64_t columns, const Epilogue& epilogue,
              const Threads& threads) {
  const Finish finish = finish_for(epilogue);
  constexpr int64_t kBlock = 4096;  // floats: half of the smallest L1
  const int64_t width = min(columns, kBlock);
  const int64_t height = kBlock / width;
  const int64_t across = ceil_div(columns, width);
  const int workers = workers_for(threads, 8.0 * rows * columns / kLanes);
  parallel(threads, workers, ceil_div(rows, height) * across, [&](Tasks& tasks) {
    float block[kBlock + kLanes] = {};
    for (int64_t task; (task = tasks.next()) >= 0;) {
      const int64_t row = task / across * height;
      const int64_t column = task % across * width;
      const Region region = {row, column, min(height, rows - row), min(width, columns - column)};
      if (sums.dtype == Dtype::f32 && region.columns % kLanes == 0) {
        finish(epilogue, reinterpret_cast<const float*>(element(sums, row, column)), sums.stride,
               region);
        continue;
      }
      convert_rows({block, Dtype::f32, width},
                   {element(sums, row, column), sums.dtype, sums.stride}, region.rows,
                   region.columns, Dtype::f32);
      finish(epilogue, block, width, region);
    }
  });
}

void fold_norm(const Norm& norm, int64_t channels, float* scale, float* shift) {
  for (int64_t c = 0; c < channels; c += kLanes) {
    const auto get = [&](const float* values) {
      return load(values + c, Dtype::f32, channels - c);
    };
    const Vec factor = (norm.weight ? get(norm.weight) : splat(1)) /
                       square_root(get(norm.variance) + norm.epsilon);
    const Vec offset =
        (get(shift) - get(norm.mean)) * factor + (norm.bias ? get(norm.bias) : Vec{});
    store(scale + c, factor, Dtype::f32, channels - c);
    store(shift + c, offset, Dtype::f32, channels - c);
  }
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
