// Loads, stores and activations of single elements, for a GPU's thread or its simulation.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include "cuda/kernels.h"

namespace intel_ext::cuda {

template <class Element, int kCount>
struct alignas(sizeof(Element) * kCount) Pack {
  Element at[kCount];
};
template <int kCount>
using Floats = Pack<float, kCount>;

template <class To, class From, int kCount>
INTEL_EXT_ANYWHERE Pack<To, kCount> converted(Pack<From, kCount> from) {
  Pack<To, kCount> to;
  for (int i = 0; i < kCount; ++i) to.at[i] = static_cast<To>(static_cast<float>(from.at[i]));
  return to;
}

template <class Element, int kCount>
INTEL_EXT_ANYWHERE Pack<Element, kCount>& pack_at(const Values& values, int64_t index) {
  return *reinterpret_cast<Pack<Element, kCount>*>(static_cast<Element*>(values.data) + index);
}

template <int kCount>
INTEL_EXT_ANYWHERE Floats<kCount> load(const Values& v, int64_t index) {
  if (v.dtype == Dtype::f32) return pack_at<float, kCount>(v, index);
  if (v.dtype == Dtype::bf16) return converted<float>(pack_at<c10::BFloat16, kCount>(v, index));
  return converted<float>(pack_at<c10::Half, kCount>(v, index));
}

template <int kCount>
INTEL_EXT_ANYWHERE void store(const Values& v, int64_t index, const Floats<kCount>& x) {
  if (v.dtype == Dtype::f32) {
    pack_at<float, kCount>(v, index) = x;
  } else if (v.dtype == Dtype::bf16) {
    pack_at<c10::BFloat16, kCount>(v, index) = converted<c10::BFloat16>(x);
  } else {
    pack_at<c10::Half, kCount>(v, index) = converted<c10::Half>(x);
  }
}

INTEL_EXT_ANYWHERE float value_or(const Values& v, int64_t index, float absent) {
  return v.data ? load<1>(v, index).at[0] : absent;
}

INTEL_EXT_ANYWHERE float rounded(float x, Dtype dtype) {
  return dtype == Dtype::f32    ? x
         : dtype == Dtype::bf16 ? float(c10::BFloat16(x))
                                : float(c10::Half(x));
}

// An activation's result, and its derivative, which the compiler drops where it is not used.
struct Activated {
  float value;
  float slope;
  bool blocks = false;  // even a gradient that is not finite
};

INTEL_EXT_ANYWHERE float logistic(float x) { return 1 / (1 + expf(-x)); }

// NaN passes, as it does not through fminf and fmaxf.
INTEL_EXT_ANYWHERE float clamped(float x, float low, float high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

INTEL_EXT_ANYWHERE Activated activate(Activation kind, float x, float alpha, float beta) {
  switch (kind) {
    case Activation::none: break;
    case Activation::clamp: return {clamped(x, alpha, beta), 1, x <= alpha || x >= beta};
    case Activation::leaky_relu:
    case Activation::prelu: return x > 0 ? Activated{x, 1} : Activated{x * alpha, alpha};
    case Activation::elu:
      return x > 0 ? Activated{x * beta, beta} : Activated{expm1f(x) * alpha, expf(x) * alpha};
    case Activation::gelu: {
      const float mass = 0.5f * erfcf(-0.707106781f * x);
      return {x * mass, mass + 0.398942280f * x * expf(-0.5f * x * x)};
    }
    case Activation::gelu_tanh: {
      const float s = logistic(x * (1.59576912f + 0.0713548163f * x * x));
      return {x * s, s + x * s * (1 - s) * (1.59576912f + 3 * 0.0713548163f * x * x)};
    }
    case Activation::silu: {
      const float s = logistic(x);
      return {x * s, s * (1 + x * (1 - s))};
    }
    case Activation::sigmoid: {
      const float s = logistic(x);
      return {s, s * (1 - s)};
    }
    case Activation::hardsigmoid: return {clamped(x + 3, 0, 6) / 6, 1.f / 6, !(fabsf(x) < 3)};
    case Activation::hardswish:
      return {x * (clamped(x + 3, 0, 6) / 6), x >= 3 ? 1 : x / 3 + 0.5f, x <= -3};
    case Activation::mish: {
      const float t = tanhf(log1pf(expf(x)));
      return {x * t, t + x * logistic(x) * (1 - t * t)};
    }
    case Activation::tanh: {
      const float t = tanhf(x);
      return {t, 1 - t * t};
    }
    case Activation::softplus:
      return x * alpha > beta ? Activated{x, 1}
                              : Activated{log1pf(expf(x * alpha)) / alpha, logistic(x * alpha)};
    case Activation::softsign: {
      const float over = 1 / (1 + fabsf(x));
      return {x * over, over * over};
    }
  }
  return {x, 1};
}

// For a clamp, sigmoid or tanh.
INTEL_EXT_ANYWHERE Activated from_result(Activation kind, float y, float alpha, float beta) {
  if (kind == Activation::clamp) return activate(kind, y, alpha, beta);
  return {y, kind == Activation::sigmoid ? y * (1 - y) : 1 - y * y};
}

}  // namespace intel_ext::cuda
