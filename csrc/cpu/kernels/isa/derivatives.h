// The gradient through each activation, on vectors, with stock's choice at each kink.
#pragma once

#include "cpu/kernels/isa/activations.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

// `g` times the derivative at `x`. A bound of a clamp that is NaN stops nothing.
template <Activation kKind>
INTEL_EXT_INLINE Vec pass_back(Vec g, Vec x, Vec alpha, Vec beta) {
  using enum Activation;
  if constexpr (kKind == none) {
    return g;
  } else if constexpr (kKind == clamp) {
    return ((x <= alpha) | (x >= beta)) ? Vec{} : g;
  } else if constexpr (kKind == leaky_relu || kKind == prelu) {
    return x > 0.f ? g : g * alpha;
  } else if constexpr (kKind == elu) {
    return g * (x > 0.f ? beta : exp(at_most(x, Vec{})) * alpha);
  } else if constexpr (kKind == gelu) {
    const Vec tail = normal_tail(absolute(x));
    return g * ((x > 0.f ? 1.f - tail : tail) + 0.398942280f * x * exp2(-0.5f * kLog2E * x * x));
  } else if constexpr (kKind == gelu_tanh) {
    const Vec s = logistic(x * (1.59576912f + 0.0713548163f * x * x));
    return g * (s + x * s * (1.f - s) * (1.59576912f + 3 * 0.0713548163f * x * x));
  } else if constexpr (kKind == silu) {
    const Vec s = logistic(x);
    return g * s * (1.f + x * (1.f - s));
  } else if constexpr (kKind == sigmoid) {
    const Vec s = logistic(x);
    return g * s * (1.f - s);
  } else if constexpr (kKind == hardsigmoid) {
    return absolute(x) < 3.f ? g * (1.f / 6) : Vec{};
  } else if constexpr (kKind == hardswish) {
    return x <= -3.f ? Vec{} : x >= 3.f ? g : g * (x * (1.f / 3) + 0.5f);
  } else if constexpr (kKind == mish) {
    const Vec e = exp(at_most(x, splat(20.f)));
    const Vec t = e * (e + 2.f) / (e * (e + 2.f) + 2.f);
    return g * (t + x * (e / (e + 1.f)) * (1.f - t * t));
  } else if constexpr (kKind == tanh) {
    const Vec t = activate<tanh>(x, alpha, beta);
    return g * (1.f - t * t);
  } else if constexpr (kKind == softplus) {
    const Vec e = exp(at_most(x * alpha, splat(20.f)));
    return x * alpha > beta ? g : g * (e / (e + 1.f));
  } else {
    static_assert(kKind == softsign);
    // The second term is NaN at infinity, as stock's gradient is.
    const Vec denominator = 1.f + absolute(x);
    return g / (denominator * denominator) + x / denominator * 0.f;
  }
}

// The same from the activation's result.
template <Activation kKind>
INTEL_EXT_INLINE Vec pass_back_from_result(Vec g, Vec y, Vec alpha, Vec beta) {
  if constexpr (kKind == Activation::sigmoid) return g * y * (1.f - y);
  if constexpr (kKind == Activation::tanh) return g * (1.f - y * y);
  if constexpr (kKind == Activation::clamp) return pass_back<kKind>(g, y, alpha, beta);
  __builtin_unreachable();
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
