// The gradient through an epilogue, and the sums that its parameters need, in one pass.

#include "cpu/gradients.h"
#include "cpu/kernels/isa/derivatives.h"
#include "cpu/kernels/isa/elements.h"
#include "cpu/kernels/isa/partition.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// Equal terms, which a mean's gradient has, all round the same way: n of them lose n / 5 units
// in the last place. Parts of this many rows bring a piece of 2,048 from 2.5e-5 to 1e-6.
constexpr int64_t kRowsInPart = 32;

template <Activation kKind, Dtype kDtype>
void pass_rows(const TailGradient& shared, int64_t first, int64_t end, float* sums) {
  const TailGradient t = shared;  // which no store can then change
  const int64_t columns = t.shape.columns, stride = t.shape.stride;
  for (int64_t row = first; row < end; ++row) {
    const auto vector = [&](int64_t j, int64_t count) __attribute__((always_inline)) {
      const auto get = [&](const void* from) __attribute__((always_inline)) {
        return load(element(from, kDtype, row * columns + j), kDtype, count);
      };
      const auto set = [&](void* to, Vec value) __attribute__((always_inline)) {
        store(element(to, kDtype, row * columns + j), value, kDtype, count);
      };
      const auto add = [&](int index, Vec value) __attribute__((always_inline)) {
        store(sums + index * stride + j, load(sums + index * stride + j) + value);
      };
      const Vec alpha = kKind == Activation::prelu ? load(t.slope + j) : splat(t.alpha);
      const Vec beta = splat(t.beta);
      Vec d = get(t.gradient);
      if (t.saved_result) {
        d = pass_back_from_result<kKind>(d, get(t.saved), alpha, beta);
      } else if (t.saved) {
        const Vec z = get(t.saved) * load(t.scale + j) + load(t.shift + j);
        if (t.factor_gradient) set(t.factor_gradient, d * activate<kKind>(z, alpha, beta));
        if (t.factor) d *= get(t.factor);
        if (kKind == Activation::prelu && sums) add(2, z > 0.f ? Vec{} : d * z);
        d = pass_back<kKind>(d, z, alpha, beta);
      }
      const Vec x = t.input ? get(t.input) - load(t.mean + j) : Vec{};
      if (sums) {
        add(0, d);
        if (t.input) add(1, d * x);
      }
      // Before the scaling, so that what cancels here is not rounded first.
      if (t.terms[1]) d -= load(t.terms[2] + j);
      if (t.terms[0]) d *= load(t.terms[0] + j);
      if (t.terms[1]) d += x * load(t.terms[1] + j);
      if (t.out) set(t.out, d);
    };
    int64_t j = 0;
    for (; j + kLanes <= columns; j += kLanes) vector(j, kLanes);
    if (j < columns) vector(j, columns - j);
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
    for (int64_t piece; (piece = tasks.next()) >= 0;) {
      const int64_t first = s.rows * piece / s.pieces, end = s.rows * (piece + 1) / s.pieces;
      if (t.sums) {
        sum_in_parts(pass, t, first, end, t.sums + 6 * piece * s.stride);
      } else {
        pass(t, first, end, nullptr);
      }
    }
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
