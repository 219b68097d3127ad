// The gradient through LayerNorm or RMSNorm, a row at a time. With y for the normalized row, and d
// for the gradient times the weight, the input's is (d - mean(d) - y mean(d y)) / deviation.

#include "cpu/gradients.h"
#include "cpu/kernels/rows/row_sum.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

template <Dtype kDtype>
void pass_row(const NormGradient n, int64_t row, float* sums) {
  const int64_t columns = n.shape.columns;
  const float mean = n.mean ? n.mean[row] : 0;
  const auto get = [&](const void* from, int64_t j, int64_t count) INTEL_EXT_ALWAYS {
    return load(element(from, kDtype, row * columns + j), kDtype, count);
  };
  const auto centred = [&](int64_t j, int64_t count)
                           INTEL_EXT_ALWAYS { return get(n.input, j, count) - mean; };
  const auto weighed = [&](int64_t j, int64_t count) INTEL_EXT_ALWAYS {
    return get(n.gradient, j, count) * load(n.weight + j);
  };
  const auto square = [&](int64_t j, int64_t count)
                          INTEL_EXT_ALWAYS { return centred(j, count) * centred(j, count); };
  const float inverse = n.inverse_deviation
                            ? n.inverse_deviation[row]
                            : 1 / __builtin_sqrtf(sum_of(columns, square) / columns + n.epsilon);
  const float level = n.mean ? sum_of(columns, weighed) / columns : 0;
  const float slope = sum_of(columns,
                             [&](int64_t j, int64_t count) INTEL_EXT_ALWAYS {
                               return weighed(j, count) * (centred(j, count) * inverse);
                             }) /
                      columns;
  const auto vector = [&](int64_t j, int64_t count) INTEL_EXT_ALWAYS {
    const Vec y = centred(j, count) * inverse, g = get(n.gradient, j, count);
    if (n.out) {
      const Vec d = (g * load(n.weight + j) - level - y * slope) * inverse;
      store(element(n.out, kDtype, row * columns + j), d, kDtype, count);
    }
    if (!sums) return;
    store(sums + j, load(sums + j) + g * y);
    store(sums + n.shape.stride + j, load(sums + n.shape.stride + j) + g);
  };
  int64_t j = 0;
  for (; j + kLanes <= columns; j += kLanes) vector(j, kLanes);
  if (j < columns) vector(j, columns - j);
}

}  // namespace

void norm_gradient(const NormGradient& n, const Threads& threads) {
  const Columns& s = n.shape;
  const int workers = workers_for(threads, s.rows * (12.0 * s.columns / kLanes + 60));
  parallel(threads, workers, s.pieces, [&](Tasks& tasks) {
    with_dtype(s.dtype, [&](auto dtype) {
      for (int64_t piece; (piece = tasks.next()) >= 0;) {
        float* sums = n.sums ? n.sums + 2 * piece * s.stride : nullptr;
        if (sums) __builtin_memset(sums, 0, 2 * s.stride * sizeof(float));
        for (int64_t row = s.rows * piece / s.pieces; row < s.rows * (piece + 1) / s.pieces; ++row)
          pass_row<decltype(dtype)::kDtype>(n, row, sums);
      }
    });
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
