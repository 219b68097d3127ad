// Winograd's F(4, 3) along one axis: 4 outputs of a 3-tap filter from 6 products.
//
// The filter and the input are evaluated at the points 0, +-a, +-b and infinity. The usual a = 1
// and b = 2 save a few multiplications, which FMA makes free anyway, and round about twice as
// badly.
#pragma once

#include "cpu/kernels/isa/simd.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET::winograd {

inline constexpr int kOutputs = 4;
inline constexpr int kPoints = 6;  // in the order 0, infinity, a, -a, b, -b
inline constexpr int kPlanes = kPoints * kPoints;

inline constexpr float kA = 0.625f;
inline constexpr float kB = 1.5f;
inline constexpr float kAA = kA * kA;
inline constexpr float kBB = kB * kB;
// 1 / M'(point), for the M below.
inline constexpr float kOverZero = 1 / (kAA * kBB);
inline constexpr float kOverA = 1 / (2 * kAA * (kAA - kBB));
inline constexpr float kOverB = 1 / (2 * kBB * (kBB - kAA));

// Each row holds the coefficients of M(x) / (x - point), where M(x) = x (x^2 - a^2) (x^2 - b^2).
INTEL_EXT_INLINE void transform_input(const Vec (&d)[kPoints], Vec (&t)[kPoints]) {
  t[0] = d[4] - (kAA + kBB) * d[2] + kAA * kBB * d[0];
  t[1] = d[5] - (kAA + kBB) * d[3] + kAA * kBB * d[1];
  const Vec even_a = d[4] - kBB * d[2], odd_a = d[3] - kBB * d[1];
  t[2] = even_a + kA * odd_a;
  t[3] = even_a - kA * odd_a;
  const Vec even_b = d[4] - kAA * d[2], odd_b = d[3] - kAA * d[1];
  t[4] = even_b + kB * odd_b;
  t[5] = even_b - kB * odd_b;
}

// The filter's polynomial at the two points of pair 0, 1 or 2.
template <int kPair>
INTEL_EXT_INLINE void transform_filter(Vec g0, Vec g1, Vec g2, Vec& first, Vec& second) {
  if constexpr (kPair == 0) {
    first = g0;
    second = g2;
  } else {
    constexpr float kPoint = kPair == 1 ? kA : kB;
    const Vec even = g0 + kPoint * kPoint * g2;
    first = even + kPoint * g1;
    second = even - kPoint * g1;
  }
}

// Output k is the sum of m * point^k / M'(point). Dividing here keeps the filter's transform, which
// runs on every call, short.
INTEL_EXT_INLINE void transform_output(const Vec (&m)[kPoints], Vec (&y)[kOutputs]) {
  const Vec sum_a = m[2] + m[3], difference_a = m[2] - m[3];
  const Vec sum_b = m[4] + m[5], difference_b = m[4] - m[5];
  y[0] = kOverZero * m[0] + kOverA * sum_a + kOverB * sum_b;
  y[1] = kOverA * kA * difference_a + kOverB * kB * difference_b;
  y[2] = kOverA * kAA * sum_a + kOverB * kBB * sum_b;
  y[3] = m[1] + kOverA * kAA * kA * difference_a + kOverB * kBB * kB * difference_b;
}

// The transposes of those two, which carry a gradient back.
INTEL_EXT_INLINE void transform_output_back(const Vec (&y)[kOutputs], Vec (&m)[kPoints]) {
  m[0] = kOverZero * y[0];
  m[1] = y[3];
  const Vec even_a = kOverA * (y[0] + kAA * y[2]), odd_a = y[1] + kAA * y[3];
  m[2] = even_a + kOverA * kA * odd_a;
  m[3] = even_a - kOverA * kA * odd_a;
  const Vec even_b = kOverB * (y[0] + kBB * y[2]), odd_b = y[1] + kBB * y[3];
  m[4] = even_b + kOverB * kB * odd_b;
  m[5] = even_b - kOverB * kB * odd_b;
}

INTEL_EXT_INLINE void transform_filter_back(const Vec (&u)[kPoints], Vec (&g)[3]) {
  const Vec sum_a = u[2] + u[3], sum_b = u[4] + u[5];
  g[0] = u[0] + sum_a + sum_b;
  g[1] = kA * (u[2] - u[3]) + kB * (u[4] - u[5]);
  g[2] = u[1] + kAA * sum_a + kBB * sum_b;
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET::winograd
