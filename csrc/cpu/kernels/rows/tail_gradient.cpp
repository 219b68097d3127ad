// The gradient through an epilogue, and the sums that its parameters need, in one pass.

#include "cpu/gradients.h"
#include "cpu/kernels/isa/derivatives.h"
#include "cpu/kernels/isa/elements.h"
#include "cpu/kernels/isa/partition.h"
#include "cpu/kernels/matmul/quick_finish.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// Equal terms, which a mean's gradient has, all round the same way: n of them lose n / 5 units
// in the last place. Parts of this many rows bring a piece of 2,048 from 2.5e-5 to 1e-6.
constexpr int64_t kRowsInPart = 32;

// Rows share the tests of what is asked for, and the loads and stores for their channel. With more,
// an exponential's terms no longer fit in registers.
constexpr int kRowsAtOnce = 2;

template <Activation kKind, Dtype kDtype, int kRows>
INTEL_EXT_INLINE void pass_vector(const TailGradient& t, int64_t row, int64_t column, int64_t count,
                                  float* sums) {
  const int64_t columns = t.shape.columns, at = row * columns + column;
  const auto get = [&](const void* from, int i) INTEL_EXT_ALWAYS {
    return load(element(from, kDtype, at + i * columns), kDtype, count);
  };
  const auto set = [&](void* to, int i, Vec value) INTEL_EXT_ALWAYS {
    store(element(to, kDtype, at + i * columns), value, kDtype, count);
  };
  const auto add = [&](int index, const auto& term) INTEL_EXT_ALWAYS {
    float* kept = sums + index * t.shape.stride + column;
    Vec total = term(0);
    INTEL_EXT_UNROLL
    for (int i = 1; i < kRows; ++i) total += term(i);
    store(kept, load(kept) + total);
  };
  const Vec alpha = kKind == Activation::prelu ? load(t.slope + column) : splat(t.alpha);
  const Vec beta = splat(t.beta);
  Vec d[kRows][1], x[kRows][1];
  INTEL_EXT_EACH_SUM(d, sum = get(t.gradient, i));
  if (t.saved_result) {
    INTEL_EXT_EACH_SUM(d, sum = pass_back_from_result<kKind>(sum, get(t.saved, i), alpha, beta));
  } else if (t.saved) {
    const Vec scale = load(t.scale + column), shift = load(t.shift + column);
    INTEL_EXT_EACH_SUM(x, sum = get(t.saved, i) * scale + shift);
    if (t.factor_gradient)
      INTEL_EXT_EACH_SUM(d, set(t.factor_gradient, i, sum * activate<kKind>(x[i][0], alpha, beta)));
    if (t.factor) INTEL_EXT_EACH_SUM(d, sum *= get(t.factor, i));
    if (kKind == Activation::prelu && sums)
      add(2, [&](int i) INTEL_EXT_ALWAYS { return x[i][0] > 0.f ? Vec{} : d[i][0] * x[i][0]; });
    INTEL_EXT_EACH_SUM(d, sum = pass_back<kKind>(sum, x[i][0], alpha, beta));
  }
  if (sums) add(0, [&](int i) INTEL_EXT_ALWAYS { return d[i][0]; });
  if (t.input) {
    const Vec mean = load(t.mean + column);
    INTEL_EXT_EACH_SUM(x, sum = get(t.input, i) - mean);
    if (sums) add(1, [&](int i) INTEL_EXT_ALWAYS { return d[i][0] * x[i][0]; });
  }
  if (!t.out) return;
  if (t.terms[0]) {
    const Vec scale = load(t.terms[0] + column);
    if (t.input && t.terms[1]) {
      // The mean goes before the scaling, so that what cancels here is not rounded first.
      const Vec slope = load(t.terms[1] + column), level = load(t.terms[2] + column);
      INTEL_EXT_EACH_SUM(d, sum = (sum - level) * scale + x[i][0] * slope);
    } else {
      INTEL_EXT_EACH_SUM(d, sum *= scale);
    }
  }
  INTEL_EXT_EACH_SUM(d, set(t.out, i, sum));
}

template <Activation kKind, Dtype kDtype>
void pass_rows(const TailGradient& shared, int64_t first, int64_t end, float* sums) {
  const TailGradient t = shared;  // which no store can then change
  const int64_t columns = t.shape.columns, whole = columns / kLanes * kLanes;
  const int64_t grouped = end - (end - first) % kRowsAtOnce;
  for (int64_t row = first; row < grouped; row += kRowsAtOnce) {
    for (int64_t j = 0; j < whole; j += kLanes)
      pass_vector<kKind, kDtype, kRowsAtOnce>(t, row, j, kLanes, sums);
  }
  for (int64_t row = whole < columns ? first : grouped; row < end; ++row) {
    for (int64_t j = row < grouped ? whole : 0; j < columns; j += kLanes)
      pass_vector<kKind, kDtype, 1>(t, row, j, columns - j, sums);
  }
}

using Pass = void (*)(const TailGradient&, int64_t, int64_t, float*);

Pass select(const TailGradient& t) {
  Pass chosen = nullptr;
  with_activation(t.activation, [&]<Activation kKind>() {
    with_dtype(t.shape.dtype,
               [&](auto dtype) { chosen = pass_rows<kKind, decltype(dtype)::kDtype>; });
  });
  return chosen;
}

void sum_in_parts(Pass pass, const TailGradient& t, int64_t first, int64_t end, float* sums) {
  const int64_t count = 3 * t.shape.stride;
  float* const part = sums + count;
  __builtin_memset(sums, 0, 2 * count * sizeof(float));
  for (; first < end; first += kRowsInPart) {
    pass(t, first, min(first + kRowsInPart, end), part);
    for (int64_t j = 0; j < count; j += kLanes) {
      store(sums + j, load(sums + j) + load(part + j));
      store(part + j, Vec{});
    }
  }
}

}  // namespace

void tail_gradient(const TailGradient& t, const Threads& threads) {
  const Columns& s = t.shape;
  const Pass pass = select(t);
  const int workers = workers_for(threads, 12.0 * s.rows * ceil_div(s.columns, kLanes));
  parallel(threads, workers, s.pieces, [&](Tasks& tasks) {
    for (int64_t task; (task = tasks.next()) >= 0;) {
      // Sums start from the end, which was written last. A second pass then starts where they end.
      const int64_t piece = t.sums ? s.pieces - 1 - task : task;
      const int64_t first = s.rows * piece / s.pieces, end = s.rows * (piece + 1) / s.pieces;
      TailGradient own = t;
      if (t.pieces_per_term) own.terms[0] += piece / t.pieces_per_term * s.columns;
      if (t.sums) {
        sum_in_parts(pass, own, first, end, t.sums + 6 * piece * s.stride);
      } else {
        pass(own, first, end, nullptr);
      }
    }
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
