// The commonest epilogues, applied while the sums are still in registers.
#pragma once

#include "cpu/kernels/isa/activations.h"
#include "cpu/kernels/isa/elements.h"
#include "cpu/runtime.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

// activation(scale * sum + shift + residual). The pointers are those of a region's first element.
struct QuickFinish {
  const float* scale;
  const float* shift;
  const char* residual;  // may be null
  int64_t residual_stride;
  char* out;
  int64_t out_stride;
  Activation activation;  // none, clamp or hardswish
  float low;
  float high;
  Dtype dtype;  // of the residual and the output: f32 or bf16
};

template <int kRows, int kVectors>
INTEL_EXT_INLINE void prefetch_tile(const QuickFinish& f, int64_t row) {
  const auto prefetch = [&](const char* base, int64_t stride) INTEL_EXT_ALWAYS {
    INTEL_EXT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const char* start = element(base, f.dtype, (row + i) * stride);
      INTEL_EXT_UNROLL
      for (int at = 0; at < kVectors * kVectorBytes; at += kCacheLine)
        __builtin_prefetch(start + at);
    }
  };
  if (f.residual) prefetch(f.residual, f.residual_stride);
  prefetch(f.out, f.out_stride);
}

template <int kRows, int kVectors, class Body>
INTEL_EXT_INLINE void for_each_sum(Vec (&sums)[kRows][kVectors], const Body& body) {
  INTEL_EXT_UNROLL
  for (int n = 0; n < kRows * kVectors; ++n) {
    body(sums[n / kVectors][n % kVectors], n / kVectors, n % kVectors * kLanes);
  }
}

#define INTEL_EXT_EACH_SUM(sums, ...)                                              \
  for_each_sum(sums, [&](Vec& sum, [[maybe_unused]] int i, [[maybe_unused]] int j) \
                         INTEL_EXT_ALWAYS { __VA_ARGS__; })

// For the tile whose first sum is at this row and column of the region.
template <int kRows, int kVectors>
INTEL_EXT_INLINE void finish_in_registers(const QuickFinish& f, int64_t row, int64_t column,
                                          Vec (&sums)[kRows][kVectors]) {
  INTEL_EXT_UNROLL
  for (int j = 0; j < kVectors; ++j) {
    const Vec scale = load(f.scale + column + j * kLanes);
    const Vec shift = load(f.shift + column + j * kLanes);
    INTEL_EXT_UNROLL
    for (int i = 0; i < kRows; ++i) sums[i][j] = sums[i][j] * scale + shift;
  }
  const auto with_f32_or_bf16 = [&](const auto& body) INTEL_EXT_ALWAYS {
    f.dtype == Dtype::f32 ? body(DtypeConstant<Dtype::f32>()) : body(DtypeConstant<Dtype::bf16>());
  };
  if (f.residual) {
    with_f32_or_bf16([&](auto dtype) INTEL_EXT_ALWAYS {
      const int64_t stride = f.residual_stride;
      const char* from = element(f.residual, dtype, row * stride + column);
      INTEL_EXT_EACH_SUM(sums, sum += load(element(from, dtype, i * stride + j), dtype));
    });
  }
  if (f.activation == Activation::clamp) {
    const Vec low = splat(f.low);
    INTEL_EXT_EACH_SUM(sums, sum = at_least(sum, low));
    if (const Vec high = splat(f.high); f.high != kInfinity) {
      INTEL_EXT_EACH_SUM(sums, sum = at_most(sum, high));
    }
  } else if (f.activation == Activation::hardswish) {
    INTEL_EXT_EACH_SUM(sums, sum *= hard_gate(sum));
  }
  with_f32_or_bf16([&](auto dtype) INTEL_EXT_ALWAYS {
    const int64_t stride = f.out_stride;
    char* to = element(f.out, dtype, row * stride + column);
    INTEL_EXT_EACH_SUM(sums, store(element(to, dtype, i * stride + j), sum, dtype));
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
