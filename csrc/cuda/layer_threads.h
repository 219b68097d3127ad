// What one thread or warp does in the kernels that follow a layer.
//
// `count_of(work)` is how many there are, and `run(work, index, warp)` is one of them. A kernel
// whose unit is a warp talks to its lanes through `warp.each` and `warp.sum`, so that a CPU can
// play them.
#pragma once

#include "cuda/elements.h"

// A loop that stays rolled puts the arrays that it indexes in local memory.
#ifdef __CUDA_ARCH__
#define INTEL_EXT_UNROLLED _Pragma("unroll")
#else
#define INTEL_EXT_UNROLLED
#endif

namespace intel_ext::cuda {

template <class Kind>
inline constexpr bool kRunsInWarps =
    std::is_same_v<Kind, AddNorm> || std::is_same_v<Kind, Suppression>;

// One thread's columns.
template <int kCount>
struct Strip {
  INTEL_EXT_ANYWHERE Strip(const Epilogue& e, int64_t thread)
      : column(thread % (e.columns / kCount) * kCount), first_row(thread / (e.columns / kCount)) {
    INTEL_EXT_UNROLLED
    for (int i = 0; i < kCount; ++i) {
      const int64_t c = column + i;
      scale[i] = value_or(e.norm_weight, c, 1);
      if (e.variance.data) scale[i] /= sqrtf(value_or(e.variance, c, 1) + e.epsilon);
      shift[i] = (value_or(e.bias, c, 0) - value_or(e.mean, c, 0)) * scale[i] +
                 value_or(e.norm_bias, c, 0);
      alpha[i] = value_or(e.slope, e.shares_slope ? 0 : c, e.alpha);
    }
  }

  int64_t column, first_row;
  float scale[kCount], shift[kCount], alpha[kCount];
};

template <int kCount>
INTEL_EXT_ANYWHERE void finish(const Epilogue& e, int64_t thread) {
  const Strip<kCount> s(e, thread);
  for (int64_t row = s.first_row; row < e.rows; row += e.sweep) {
    const int64_t at = row * e.columns + s.column;
    Floats<kCount> y = load<kCount>(e.sums, at), before = {}, after = {};
    if (e.before.data) before = load<kCount>(e.before, at);
    if (e.after.data) after = load<kCount>(e.after, at);
    INTEL_EXT_UNROLLED
    for (int i = 0; i < kCount; ++i) {
      const float z = y.at[i] * s.scale[i] + s.shift[i] + before.at[i];
      const float value = activate(e.activation, z, s.alpha[i], e.beta).value;
      y.at[i] = e.multiply_after ? value * after.at[i] : value + after.at[i];
    }
    store(e.out, at, y);
  }
}

template <int kCount>
INTEL_EXT_ANYWHERE void pass_back(const EpilogueGradient& g, int64_t thread) {
  const Epilogue& e = g.forward;
  const Strip<kCount> s(e, thread);
  float totals[3][kCount] = {};
  for (int64_t row = s.first_row; row < e.rows; row += e.sweep) {
    const int64_t at = row * e.columns + s.column;
    Floats<kCount> d = load<kCount>(g.gradient, at), y = {}, after = {};
    if (e.sums.data) y = load<kCount>(e.sums, at);
    if (e.after.data) after = load<kCount>(e.after, at);
    INTEL_EXT_UNROLLED
    for (int i = 0; i < kCount; ++i) {
      const float z = y.at[i] * s.scale[i] + s.shift[i];
      const Activated a = g.from_result ? from_result(e.activation, y.at[i], e.alpha, e.beta)
                                        : activate(e.activation, z, s.alpha[i], e.beta);
      const float outer = e.after.data ? d.at[i] * after.at[i] : d.at[i];
      const float inner = a.blocks ? 0 : outer * a.slope;
      totals[0][i] += inner;
      totals[1][i] += inner * y.at[i];
      totals[2][i] += z > 0 ? 0 : outer * z;
      after.at[i] = d.at[i] * a.value;
      d.at[i] = inner * s.scale[i];
    }
    store(e.out, at, d);
    if (g.after_gradient.data) store(g.after_gradient, at, after);
  }
  if (!g.totals) return;
  INTEL_EXT_UNROLLED
  for (int kind = 0; kind < 3; ++kind) {
    for (int i = 0; i < kCount; ++i)
      g.totals[(s.first_row * 3 + kind) * e.columns + s.column + i] = totals[kind][i];
  }
}

// The row is read three times, of which the last two come from the cache.
template <int kCount, class Warp>
INTEL_EXT_ANYWHERE void normalize(const AddNorm& n, int64_t row, const Warp& warp) {
  const auto walk = [&](int lane, const auto& visit) {
    for (int64_t c = lane * kCount; c < n.columns; c += kWarp * kCount) {
      Floats<kCount> x = load<kCount>(n.input, row * n.columns + c);
      const Floats<kCount> residual = load<kCount>(n.residual, row * n.columns + c);
      for (int i = 0; i < kCount; ++i) x.at[i] = rounded(x.at[i] + residual.at[i], n.sum.dtype);
      visit(c, x);
    }
  };
  const auto mean_of = [&](const auto& term) {
    return warp.sum([&](int lane) {
      float total = 0;
      walk(lane, [&](int64_t, const Floats<kCount>& x) {
        for (int i = 0; i < kCount; ++i) total += term(x.at[i]);
      });
      return total;
    }) / n.columns;
  };
  const auto variance_around = [&](float centre) {
    return mean_of([&](float x) { return (x - centre) * (x - centre); });
  };
  float mean = n.rms ? 0 : mean_of([](float x) { return x; }), variance = variance_around(mean);
  // Beside so small a spread the sum's rounding would show, as in cpu/kernels/rows/row_moments.h.
  if (!n.rms && !(variance > mean * mean / 16)) {
    const int64_t at = row * n.columns;
    const float first =
        rounded(value_or(n.input, at, 0) + value_or(n.residual, at, 0), n.sum.dtype);
    mean = first + mean_of([&](float x) { return x - first; });
    variance = variance_around(mean);
  }
  const float inverse = 1 / sqrtf(variance + n.epsilon);
  warp.each([&](int lane) {
    walk(lane, [&](int64_t c, Floats<kCount> x) {
      store(n.sum, row * n.columns + c, x);
      for (int i = 0; i < kCount; ++i) {
        x.at[i] =
            (x.at[i] - mean) * inverse * value_or(n.weight, c + i, 1) + value_or(n.bias, c + i, 0);
      }
      store(n.out, row * n.columns + c, x);
    });
  });
}

inline int64_t count_of(const Epilogue& e) {
  return e.sweep * (e.columns / (e.packed ? kPack : 1));
}
inline int64_t count_of(const EpilogueGradient& g) { return count_of(g.forward); }
inline int64_t count_of(const AddNorm& n) { return n.rows; }

template <class Warp>
INTEL_EXT_ANYWHERE void run(const Epilogue& e, int64_t thread, const Warp&) {
  e.packed ? finish<kPack>(e, thread) : finish<1>(e, thread);
}
template <class Warp>
INTEL_EXT_ANYWHERE void run(const EpilogueGradient& g, int64_t thread, const Warp&) {
  g.forward.packed ? pass_back<kPack>(g, thread) : pass_back<1>(g, thread);
}
template <class Warp>
INTEL_EXT_ANYWHERE void run(const AddNorm& n, int64_t row, const Warp& warp) {
  n.packed ? normalize<kPack>(n, row, warp) : normalize<1>(n, row, warp);
}

}  // namespace intel_ext::cuda
