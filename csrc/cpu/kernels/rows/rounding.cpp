// Activations from floats to bytes.

#include "cpu/kernels/isa/bytes.h"
#include "cpu/kernels/isa/partition.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

template <class Body>
INTEL_EXT_INLINE void for_vectors(int64_t columns, const Body& body) {
  int64_t j = 0;
  for (; j + kLanes <= columns; j += kLanes) body(j, kLanes);
  if (j < columns) body(j, columns - j);
}

// The grid has zero on it. Its scale is NaN if the row is not finite, and so then is the result.
template <Dtype kDtype>
Grid finest_grid(const char* row, int64_t columns) {
  Vec above = {}, below = {};
  Ints broken = {};
  for_vectors(columns, [&](int64_t j, int64_t count) INTEL_EXT_ALWAYS {
    const Vec x = load(element(row, kDtype, j), kDtype, count);
    above = x > above ? x : above;
    below = -x > below ? -x : below;
    broken |= (Ints)(x - x);
  });
  const float low = largest_lane(below);
  const float scale = largest_lane(above) / 255 + low / 255 + sum_lanes((Vec)broken);
  const float step = scale < kLeastScale ? kLeastScale : scale;
  return {step, static_cast<float>(to_levels(splat(low / step))[0])};
}

// Returns whether the columns are finite.
template <Dtype kDtype>
bool round_row(const Rounding r, int64_t row, Span columns) {
  const char* input = element(r.input, row, columns.first);
  const Grid grid = r.grid ? *r.grid : r.row_grids[row] = finest_grid<kDtype>(input, r.columns);
  const float inverse = 1 / grid.scale;
  uint8_t* out = r.out + row * r.out_stride + columns.first;
  Ints broken = {};
  for_vectors(columns.count, [&](int64_t j, int64_t count) INTEL_EXT_ALWAYS {
    Vec x = load(element(input, kDtype, j), kDtype, count);
    broken |= (Ints)(x - x);
    if (r.smoothing) x *= load(r.smoothing + columns.first + j, Dtype::f32, count);
    store_bytes(out + j, to_levels(x * inverse + grid.zero), count);
  });
  return sum_lanes((Vec)broken) == 0;
}

}  // namespace

bool round_to_bytes(const Rounding& r, const Threads& threads) {
  constexpr int64_t kTaskElements = 8192;
  const Pieces across(r.columns, r.grid ? kTaskElements : r.columns);
  const Pieces down(r.rows, ceil_div(kTaskElements, r.columns));
  bool finite = true;
  const int workers = workers_for(threads, 6.0 * r.rows * r.columns / kLanes);
  parallel(threads, workers, down.count * across.count, [&](Tasks& tasks) {
    with_dtype(r.input.dtype, [&](auto dtype) {
      for (int64_t task; (task = tasks.next()) >= 0;) {
        const auto [first, count] = down[task / across.count];
        for (int64_t i = 0; i < count; ++i) {
          if (!round_row<decltype(dtype)::kDtype>(r, first + i, across[task % across.count]))
            __atomic_store_n(&finite, false, __ATOMIC_RELAXED);
        }
      }
    });
  });
  return finite || !r.grid;
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
