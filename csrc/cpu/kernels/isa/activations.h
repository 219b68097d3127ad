// The activations, on vectors. Each keeps its relative error near 1e-6 where its value is tiny,
// and is not finite wherever stock's is not.
#pragma once

#include "cpu/kernels/isa/simd.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

inline constexpr float kInfinity = __builtin_inff();

INTEL_EXT_INLINE Vec absolute(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

inline constexpr float kLog2E = 1.44269504f;

// 2^t = power * (one + r * slope), where n = t - r is the nearest integer and power = 2^(n +
// kShift). The other factor carries 2^-kShift, which moves the range of t at no cost.
struct Exponential {
  Vec power;
  float one;
  Vec r;
  Vec slope;
};

// For t + kShift <= 128. There and at -127, the power's bit pattern is infinity and zero.
template <int kShift>
INTEL_EXT_INLINE Exponential split_exp2(Vec t) {
  constexpr float kOne = __builtin_bit_cast(float, (127 - kShift) << 23);
  t = at_least(t, splat(-127.f - kShift));
  // Adding 1.5 * 2^23 leaves the rounded integer, with the exponent's bias, in the lowest bits.
  constexpr float kShifter = 0x1.8p23f + 127 + kShift;
  const Vec shifted = t + kShifter;
  const Vec r = t - (shifted - kShifter);
  // A minimax fit, which gives 2^r a relative error of 1e-7.
  Vec slope = (0.00132647273f * kOne * r + 0.00967151299f * kOne) * r + 0.0555073358f * kOne;
  slope = (slope * r + 0.240222424f * kOne) * r + 0.693147004f * kOne;
  return {(Vec)((Bits)shifted << 23), kOne, r, slope};
}

// Unshifted, it gives zero for most subnormal results, which Intel's cores multiply slowly.
template <int kShift = 0>
INTEL_EXT_INLINE Vec exp2(Vec t) {
  const Exponential e = split_exp2<kShift>(t);
  return e.power * (e.r * e.slope + e.one);
}

// For x <= 70. It reaches zero where stock's does, after the subnormals, so that its logarithm is
// finite where stock's is. Rounding the product adds a relative error of 6e-8 |x|.
INTEL_EXT_INLINE Vec exp(Vec x) { return exp2<25>(x * kLog2E); }

// For x <= 88, where the result is a factor in many products.
INTEL_EXT_INLINE Vec exp_or_zero(Vec x) { return exp2(x * kLog2E); }

// For x <= 0.
INTEL_EXT_INLINE Vec expm1(Vec x) {
  const Exponential e = split_exp2<0>(x * kLog2E);
  return e.power * (e.r * e.slope) + (e.power - 1.f);
}

// x / (1 + 2^t). The shift keeps 2^t finite all the way up to t = 128.
INTEL_EXT_INLINE Vec over_one_plus_exp2(Vec x, Vec t) {
  return x / (1.f + exp2<-1>(at_most(t, splat(129.f))));
}

// For 0 <= x <= 1: the series of 2 atanh(s / 2), where s = x / (1 + x / 2) is at most 2/3.
INTEL_EXT_INLINE Vec log1p(Vec x) {
  const Vec s = x / (1.f + 0.5f * x);
  const Vec q = s * s;
  const Vec inner = (1.f / 11264 * q + 1.f / 2304) * q + 1.f / 448;
  return s * (((inner * q + 1.f / 80) * q + 1.f / 12) * q + 1.f);
}

// The normal distribution's mass beyond a >= 0, as exp(-a^2 / 2) t P(t) with t = 1 / (1 + 0.36 a).
// P is a minimax fit on [0, 14.5], with relative error 1e-6; past that the mass underflows.
INTEL_EXT_INLINE Vec normal_tail(Vec a) {
  const Vec t = 1.f / (1.f + 0.36f * a);
  Vec p = (0.0467823667f * t - 0.178826194f) * t + 0.179677111f;
  p = (((p * t + 0.0274269826f) * t + 0.139399935f) * t + 0.141830406f) * t + 0.143708967f;
  return exp2(-0.5f * kLog2E * a * a) * (t * p);
}

INTEL_EXT_INLINE Vec hard_gate(Vec x) {
  return at_most(at_least(x + 3.f, Vec{}), splat(6.f)) * (1.f / 6);
}

// `alpha` and `beta` are described at `Activation`; PReLU's slopes arrive as `alpha`.
template <Activation kKind>
INTEL_EXT_INLINE Vec activate(Vec x, Vec alpha, Vec beta) {
  using enum Activation;
  if constexpr (kKind == none) {
    return x;
  } else if constexpr (kKind == clamp) {
    return at_most(at_least(x, alpha), beta);
  } else if constexpr (kKind == leaky_relu || kKind == prelu) {
    return x > 0.f ? x : x * alpha;
  } else if constexpr (kKind == elu) {
    return x > 0.f ? x * beta : expm1(at_most(x, Vec{})) * alpha;
  } else if constexpr (kKind == gelu) {
    return at_least(x, Vec{}) - absolute(x) * normal_tail(absolute(x));
  } else if constexpr (kKind == gelu_tanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2u), and u = sqrt(2 / pi) (x + 0.044715 x^3).
    return over_one_plus_exp2(x, x * (-1.59576912f * kLog2E - 0.0713548163f * kLog2E * x * x));
  } else if constexpr (kKind == silu) {
    return over_one_plus_exp2(x, x * -kLog2E);
  } else if constexpr (kKind == sigmoid) {
    return over_one_plus_exp2(splat(1), x * -kLog2E);
  } else if constexpr (kKind == hardsigmoid) {
    return hard_gate(x);
  } else if constexpr (kKind == hardswish) {
    return x * hard_gate(x);
  } else if constexpr (kKind == mish) {
    // tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2), and rounds to 1 long before x is 20.
    const Vec e = exp(at_most(x, splat(20.f)));
    const Vec n = e * (e + 2.f);
    return x * (n / (n + 2.f));
  } else if constexpr (kKind == tanh) {
    const Vec m = expm1(-2.f * absolute(x));
    return (Vec)((Bits)absolute(m / (m + 2.f)) | ((Bits)x & 0x80000000));
  } else if constexpr (kKind == softplus) {
    const Vec z = x * alpha;
    return z > beta ? x : (at_least(z, Vec{}) + log1p(exp(-absolute(z)))) / alpha;
  } else {
    static_assert(kKind == softsign);
    return x / (1.f + absolute(x));
  }
}

INTEL_EXT_INLINE Vec logistic(Vec x) { return activate<Activation::sigmoid>(x, Vec{}, Vec{}); }

// Calls `body.operator()<kKind>()` with `kind` as a compile-time constant.
template <int kIndex = 0, class Body>
void with_activation(Activation kind, const Body& body) {
  constexpr auto kKind = static_cast<Activation>(kIndex);
  if constexpr (kKind != Activation::softsign) {
    if (kind != kKind) return with_activation<kIndex + 1>(kind, body);
  }
  body.template operator()<kKind>();
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
