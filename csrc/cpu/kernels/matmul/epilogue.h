// Turning a block of sums into output.
#pragma once

#include "cpu/kernels/matmul/tile.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

// A rectangle of the output.
struct Region {
  int64_t row;
  int64_t column;
  int64_t rows;
  int64_t columns;
};

// `sums` holds the region's sums from its first element on, in rows readable to a whole vector.
using Finish = void (*)(const Epilogue&, const float* sums, int64_t stride, const Region&);

Finish finish_for(const Epilogue& epilogue);

// The epilogue for every `step`th row from `first` on.
INTEL_EXT_INLINE Epilogue every_nth_row(Epilogue e, int64_t first, int64_t step) {
  const auto move = [&](auto& rows) INTEL_EXT_ALWAYS {
    if (rows.data) rows.data = element(rows, first, 0);
    rows.stride *= step;
  };
  move(e.before), move(e.after), move(e.out);
  return e;
}

// Whether tiles of whole vectors can apply this epilogue themselves.
inline bool is_quick(const Epilogue& e) {
  using enum Activation;
  return (e.activation == none || e.activation == clamp || e.activation == hardswish) &&
         !e.after.data && e.out.dtype != Dtype::f16 &&
         (!e.before.data || e.before.dtype == e.out.dtype);
}

INTEL_EXT_INLINE QuickFinish quick_finish(const Epilogue& e, const Region& r) {
  return {e.scale + r.column,
          e.shift + r.column,
          e.before.data ? element(e.before, r.row, r.column) : nullptr,
          e.before.stride,
          element(e.out, r.row, r.column),
          e.out.stride,
          e.activation,
          e.alpha,
          e.beta,
          e.out.dtype};
}

// Starts the region's output and residuals on their way into the cache, so that they arrive while
// its sums are made.
INTEL_EXT_INLINE void prefetch_region(const Epilogue& e, const Region& r) {
  const auto prefetch = [&](const Rows& rows) INTEL_EXT_ALWAYS {
    if (!rows.data) return;
    const char* row = element(rows, r.row, r.column);
    const int64_t bytes = r.columns * size_of(rows.dtype);
    for (int64_t i = 0; i < r.rows; ++i, row += rows.stride * size_of(rows.dtype)) {
      for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(row + at, 0, 2);
    }
  };
  prefetch(e.before);
  prefetch(e.after);
  prefetch({e.out.data, e.out.dtype, e.out.stride});
}

void epilogue(const Rows& sums, int64_t rows, int64_t columns, const Epilogue& epilogue,
              const Threads& threads);

void fold_norm(const Norm& norm, int64_t channels, float* scale, float* shift);

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
