// LayerNorm, a row at a time, in three passes, of which the last two find the row in L1.

#include "cpu/kernels/isa/copy.h"
#include "cpu/kernels/rows/row_moments.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

template <Dtype kDtype>
void normalize_row(const LayerNorm n, int64_t row, const float* weight, const float* bias) {
  const char* input = element(n.input, kDtype, row * n.columns);
  const auto value = [&](int64_t j, int64_t count) INTEL_EXT_ALWAYS {
    return load(element(input, kDtype, j), kDtype, count);
  };
  const RowMoments moments = moments_of(n.columns, value);
  const float mean = moments.mean, inverse = 1 / __builtin_sqrtf(moments.variance + n.epsilon);
  store(element(n.mean, n.parameter_dtype, row), splat(mean), n.parameter_dtype, 1);
  store(element(n.inverse_deviation, n.parameter_dtype, row), splat(inverse), n.parameter_dtype, 1);

  char* out = element(n.out, kDtype, row * n.columns);
  const auto vector = [&](int64_t j, int64_t count) INTEL_EXT_ALWAYS {
    const Vec y = (value(j, count) - mean) * inverse * load(weight + j) + load(bias + j);
    store(element(out, kDtype, j), y, kDtype, count);
  };
  int64_t j = 0;
  for (; j + kLanes <= n.columns; j += kLanes) vector(j, kLanes);
  if (j < n.columns) vector(j, n.columns - j);
}

}  // namespace

void layer_norm(const LayerNorm& n, const Addends& addends, const Threads& threads) {
  const int64_t padded = round_up(n.columns, kLanes);
  const Pieces bands(n.rows, ceil_div(8192, padded));
  parallel(threads, workers_for(threads, n.rows * (8.0 * padded / kLanes + 60)), bands.count,
           [&](Tasks& tasks) {
             float* weight = reinterpret_cast<float*>(scratch(2 * padded * sizeof(float)));
             float* bias = weight + padded;
             const auto widen = [&](float* to, const void* from, float absent) {
               for (int64_t j = from ? padded - kLanes : 0; j < padded; j += kLanes)
                 store(to + j, splat(absent));
               if (from) convert(to, Dtype::f32, from, n.parameter_dtype, n.columns, Dtype::f32);
             };
             widen(weight, n.weight, 1);
             widen(bias, n.bias, 0);
             with_dtype(n.dtype, [&](auto dtype) {
               for (int64_t task; (task = tasks.next()) >= 0;) {
                 const auto [first, count] = bands[task];
                 for (int64_t row = first; row < first + count; ++row) {
                   add_row<decltype(dtype)::kDtype>(addends, n.input, row * n.columns, n.columns);
                   normalize_row<decltype(dtype)::kDtype>(n, row, weight, bias);
                 }
               }
             });
           });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
