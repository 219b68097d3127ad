// The mean and variance of each column, in one pass over memory.
//
// A few rows at a time are read twice, for their mean and then for the distances from it, and are
// merged with the earlier ones by the formula of Chan, Golub and LeVeque. All of it is relative to
// the first row, so that a mean far from zero costs no digits.

#include "cpu/gradients.h"
#include "cpu/kernels/isa/elements.h"
#include "cpu/kernels/isa/partition.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// They stay in registers between the two readings.
constexpr int kRowsAtOnce = 8;

template <Dtype kDtype, int kRows>
INTEL_EXT_INLINE void merge(const Moments& m, int64_t row, int64_t earlier, float* sums) {
  const int64_t columns = m.shape.columns;
  const char* const first = static_cast<const char*>(m.input);
  const char* const rows = element(first, kDtype, row * columns);
  float* const squares = sums + m.shape.stride;
  const float share = float(kRows) / (earlier + kRows);
  const float weight = share * earlier;
  const auto vector = [&](int64_t j, int64_t count) INTEL_EXT_ALWAYS {
    const Vec pivot = load(element(first, kDtype, j), kDtype, count);
    Vec x[kRows], mean = {}, own = {};
    INTEL_EXT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      mean += x[i] = load(element(rows, kDtype, i * columns + j), kDtype, count) - pivot;
    }
    mean *= 1.f / kRows;
    INTEL_EXT_UNROLL
    for (int i = 0; i < kRows; ++i) own += (x[i] - mean) * (x[i] - mean);
    const Vec step = mean - load(sums + j);
    store(sums + j, load(sums + j) + step * share);
    store(squares + j, load(squares + j) + (own + step * step * weight));
  };
  int64_t j = 0;
  for (; j + kLanes <= columns; j += kLanes) vector(j, kLanes);
  if (j < columns) vector(j, columns - j);
}

}  // namespace

void moments(const Moments& m, const Threads& threads) {
  const Columns& s = m.shape;
  const int workers = workers_for(threads, 4.0 * s.rows * ceil_div(s.columns, kLanes));
  parallel(threads, workers, s.pieces, [&](Tasks& tasks) {
    with_dtype(s.dtype, [&](auto dtype) {
      constexpr Dtype kDtype = decltype(dtype)::kDtype;
      for (int64_t task; (task = tasks.next()) >= 0;) {
        const int64_t piece = s.pieces - 1 - task;  // the end was written last, and is in the cache
        float* sums = m.sums + 2 * piece * s.stride;
        __builtin_memset(sums, 0, 2 * s.stride * sizeof(float));
        const int64_t first = s.rows * piece / s.pieces, end = s.rows * (piece + 1) / s.pieces;
        int64_t row = first;
        for (; row + kRowsAtOnce <= end; row += kRowsAtOnce)
          merge<kDtype, kRowsAtOnce>(m, row, row - first, sums);
        for (; row < end; ++row) merge<kDtype, 1>(m, row, row - first, sums);
      }
    });
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
