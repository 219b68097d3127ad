// RMSNorm and the rotary embedding.

#include "cpu/language.h"

#include "cpu/kernels/isa/elements.h"
#include "cpu/kernels/rows/row_sum.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// Calls `body(dtype, row)` for each row.
template <class Body>
void for_rows(int64_t rows, int64_t columns, Dtype dtype, const Threads& threads,
              const Body& body) {
  const Pieces bands(rows, ceil_div(8192, columns));
  const int workers = workers_for(threads, rows * (4.0 * columns / kLanes + 40));
  parallel(threads, workers, bands.count, [&](Tasks& tasks) {
    with_dtype(dtype, [&](auto constant) {
      for (int64_t task; (task = tasks.next()) >= 0;) {
        const auto [first, count] = bands[task];
        for (int64_t i = 0; i < count; ++i) body(constant, first + i);
      }
    });
  });
}

}  // namespace

void rms_norm(const RmsNorm& shared, const Addends& addends, const Threads& threads) {
  for_rows(shared.rows, shared.columns, shared.dtype, threads, [&](auto dtype, int64_t row) {
    const RmsNorm n = shared;
    const int64_t first = row * n.columns;
    add_row<decltype(dtype)::kDtype>(addends, n.input, first, n.columns);
    const float squares = sum_of(n.columns, [&](int64_t j, int64_t count) {
      const Vec x = load(element(n.input, dtype, first + j), dtype, count);
      return x * x;
    });
    const float inverse = 1 / __builtin_sqrtf(squares / n.columns + n.epsilon);
    for (int64_t j = 0; j < n.columns; j += kLanes) {
      const int64_t count = n.columns - j;
      const Vec x = load(element(n.input, dtype, first + j), dtype, count) * inverse;
      store(element(n.out, dtype, first + j), x * load(element(n.weight, dtype, j), dtype, count),
            dtype, count);
    }
  });
}

void rotary(const Rotary& r, const Threads& threads) {
  const int64_t half = r.features / 2;
  const bool back = r.passes_back;
  const int64_t rows = r.batch * r.tokens * r.heads;
  for_rows(rows, r.features, r.input.dtype, threads, [&](auto dtype, int64_t row) {
    const auto start = [&](const Heads& h) {
      return element(h.data, dtype,
                     row / r.heads / r.tokens * h.batch_stride + row % r.heads * h.head_stride +
                         row / r.heads % r.tokens * h.token_stride);
    };
    const char *input = start(r.input), *cosines = start(r.cosines), *sines = start(r.sines);
    char* out = const_cast<char*>(start(r.out));
    for (int64_t j = 0; j < half; j += kLanes) {
      const auto get = [&](const char* from, int64_t at) {
        return load(element(from, dtype, at + j), dtype, half - j);
      };
      const Vec x = get(input, 0), y = get(input, half);
      const Vec low = -get(sines, 0), high = get(sines, half);
      store(element(out, dtype, j), x * get(cosines, 0) + y * (back ? high : low), dtype, half - j);
      store(element(out, dtype, half + j), y * get(cosines, half) + x * (back ? low : high), dtype,
            half - j);
    }
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
