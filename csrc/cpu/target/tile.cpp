#include "cpu/target/tile.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

template <Dtype kDtype, int kRows, int kVectors>
INTEL_EXT_INLINE void finish_in_registers(const QuickFinish f, Vec (&sums)[kRows][kVectors]) {
  INTEL_EXT_UNROLL
  for (int j = 0; j < kVectors; ++j) {
    const Vec scale = load(f.scale + j * kLanes);
    const Vec shift = load(f.shift + j * kLanes);
    INTEL_EXT_UNROLL
    for (int i = 0; i < kRows; ++i) sums[i][j] = sums[i][j] * scale + shift;
  }
  const Vec low = splat(f.low);
  const Vec high = splat(f.high);
  INTEL_EXT_UNROLL
  for (int i = 0; i < kRows; ++i) {
    if (f.residual) {
      INTEL_EXT_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        sums[i][j] += load(element(f.residual, kDtype, i * f.residual_stride + j * kLanes), kDtype);
      }
    }
    INTEL_EXT_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const Vec y = at_most(at_least(sums[i][j], low), high);
      store(element(f.out, kDtype, i * f.out_stride + j * kLanes), y, kDtype);
    }
  }
}

template <int kRows, int kVectors, bool kPairs>
void multiply(const Tile& tile) {
  Vec sums[kRows][kVectors];
  const char* rows[kRows];
  INTEL_EXT_UNROLL
  for (int i = 0; i < kRows; ++i) {
    rows[i] = tile.rows[i];
    INTEL_EXT_UNROLL
    for (int j = 0; j < kVectors; ++j) sums[i][j] = Vec{};
  }
  const char* panel = tile.panel;
  uintptr_t ahead = tile.prefetch.address;
  const int64_t ahead_step = tile.prefetch.per_step;

  const auto step = [&](int64_t at) __attribute__((always_inline)) {
    Vec b[kVectors];
    INTEL_EXT_UNROLL
    for (int j = 0; j < kVectors; ++j) b[j] = load(panel + j * kVectorBytes);
    panel += kVectors * kVectorBytes;
    INTEL_EXT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      float scalar;
      __builtin_memcpy(&scalar, rows[i] + at, sizeof scalar);
      const Vec a = splat(scalar);
      INTEL_EXT_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        sums[i][j] = kPairs ? add_pair_products(sums[i][j], b[j], a) : sums[i][j] + a * b[j];
      }
    }
  };

  for (int64_t r = 0; r < tile.run_count; ++r) {
    int64_t at = tile.runs[r].offset;
    const int64_t end = at + tile.runs[r].steps * kStepBytes;
    do {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      ahead += ahead_step;
      step(at);
      at += kStepBytes;
    } while (at != end);
    ahead += tile.prefetch.per_run;
  }

  // Adding earlier sums last keeps the rounding error of a long sum near that of one block.
  float* const out = tile.sums;
  const int64_t stride = tile.sums_stride;
  if (tile.accumulate) {
    INTEL_EXT_UNROLL
    for (int n = 0; n < kRows * kVectors; ++n) {
      sums[n / kVectors][n % kVectors] += load(out + n / kVectors * stride + n % kVectors * kLanes);
    }
  }
  if (!tile.finish) {
    INTEL_EXT_UNROLL
    for (int n = 0; n < kRows * kVectors; ++n) {
      store(out + n / kVectors * stride + n % kVectors * kLanes, sums[n / kVectors][n % kVectors]);
    }
  } else if (tile.finish->dtype == Dtype::f32) {
    finish_in_registers<Dtype::f32>(*tile.finish, sums);
  } else {
    finish_in_registers<Dtype::bf16>(*tile.finish, sums);
  }
}

struct Table {
  TileKernel kernels[2][kMaxVectors][kMaxRows];
};

template <int kRows = 1, int kVectors = 1>
constexpr Table fill(Table table) {
  table.kernels[0][kVectors - 1][kRows - 1] = multiply<kRows, kVectors, false>;
  table.kernels[1][kVectors - 1][kRows - 1] = multiply<kRows, kVectors, kNativeBf16>;
  if constexpr (kRows < tile_rows(kVectors)) {
    return fill<kRows + 1, kVectors>(table);
  } else if constexpr (kVectors < kMaxVectors) {
    return fill<1, kVectors + 1>(table);
  } else {
    return table;
  }
}

constexpr Table kTable = fill({});

}  // namespace

TileKernel tile_kernel(int64_t rows, int64_t vectors, bool pairs) {
  return kTable.kernels[pairs][vectors - 1][rows - 1];
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
