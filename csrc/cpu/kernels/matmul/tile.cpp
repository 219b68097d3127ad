#include "cpu/kernels/matmul/tile.h"

#include "cpu/kernels/isa/bytes.h"
#include "cpu/kernels/matmul/library_tiles.h"
#include "cpu/library_tile.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

enum Arithmetic { kFloats, kPairs, kShorts, kVnni, kArithmetics };

// What this target is compiled for. Without VNNI, 512 bits of integers are no faster than floats.
constexpr Arithmetic compiled(Arithmetic wanted) {
  if (wanted == kPairs) return kNativeBf16 ? kPairs : kFloats;
  if (wanted == kFloats || (kHasPairProducts && kLanes == 8)) return wanted;
  return kHasPairProducts ? kVnni : kShorts;
}

// The smaller side of the tile stays in registers, and the other passes through one.
template <int kRows, int kVectors, Arithmetic kKind, class Sum>
INTEL_EXT_INLINE void step(Sum (&sums)[kRows][kVectors], const char* (&rows)[kRows], int64_t at,
                           const char* panel) {
  const auto broadcast = [&](int i) INTEL_EXT_ALWAYS {
    float scalar;
    __builtin_memcpy(&scalar, rows[i] + at, sizeof scalar);
    return splat(scalar);
  };
  const auto add = [](Sum& sum, Vec a, Vec b) INTEL_EXT_ALWAYS {
    if constexpr (kKind >= kShorts) {
      sum = add_short_products<kKind == kVnni>(sum, (Ints)a, (Ints)b);
    } else {
      sum = kKind == kPairs ? add_pair_products(sum, b, a) : sum + a * b;
    }
  };
  if constexpr (kRows >= kVectors || kKind == kShorts) {
    // Without VNNI a product needs a register, and panel vectors that find none are read again.
    constexpr int kHeld = min(kVectors, kRegisters - kRows * kVectors - 1 - (kKind == kShorts));
    Vec b[kHeld];
    INTEL_EXT_UNROLL
    for (int j = 0; j < kHeld; ++j) b[j] = in_register(load(panel + j * kVectorBytes));
    INTEL_EXT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Vec a = broadcast(i);
      if constexpr (kHeld < kVectors) asm("" : "+r"(panel));
      INTEL_EXT_UNROLL
      for (int j = 0; j < kVectors; ++j)
        add(sums[i][j], a, j < kHeld ? b[j] : load(panel + j * kVectorBytes));
    }
  } else {
    Vec a[kRows];
    INTEL_EXT_UNROLL
    for (int i = 0; i < kRows; ++i) a[i] = broadcast(i);
    INTEL_EXT_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const Vec b = in_register(load(panel + j * kVectorBytes));
      INTEL_EXT_UNROLL
      for (int i = 0; i < kRows; ++i) add(sums[i][j], a[i], b);
    }
  }
}

// `span` is whole tiles.
template <int kRows, int kVectors, Arithmetic kKind>
void multiply_tiles(const Tiles& t, Span span, Prefetch& prefetch) {
  const char* ahead = prefetch.address;
  const int64_t ahead_step = prefetch.per_step, step_bytes = t.step_bytes;
  for (int64_t row = span.first; row < span.first + span.count; row += kRows) {
    const char* rows[kRows];
    if (t.rows) {
      INTEL_EXT_UNROLL
      for (int i = 0; i < kRows; ++i) rows[i] = t.rows[row + i];
    } else {
      INTEL_EXT_UNROLL
      for (int i = 0; i < kRows; ++i) {
        rows[i] = static_cast<const char*>(t.first_row) + (row + i) * t.row_bytes;
      }
    }
    if (t.finish) prefetch_tile<kRows, kVectors>(*t.finish, row);
    if (t.accumulate) {
      INTEL_EXT_UNROLL
      for (int i = 0; i < kRows; ++i) {
        INTEL_EXT_UNROLL
        for (int j = 0; j < kVectors * kLanes; j += kCacheLine / 4)
          __builtin_prefetch(t.sums + (row + i) * t.sums_stride + j);
      }
    }

    const auto add_steps = [&](auto& totals, const char* panel) INTEL_EXT_ALWAYS {
      const Run* run = t.runs;
      do {
        int64_t at = run->offset;
        const int64_t end = at + run->steps * step_bytes;
        do {
          __builtin_prefetch(ahead, 0, 2);
          ahead += ahead_step;
          step<kRows, kVectors, kKind>(totals, rows, at, panel);
          panel += kVectors * kVectorBytes;
          at += step_bytes;
        } while (at != end);
      } while (kKind < kShorts && ++run != t.runs + t.run_count);
    };
    Vec sums[kRows][kVectors];
    if constexpr (kKind >= kShorts) {
      const float* scales = static_cast<const float*>(t.panel);
      Ints whole[kRows][kVectors];
      INTEL_EXT_UNROLL
      for (int n = 0; n < kRows * kVectors; ++n) whole[n / kVectors][n % kVectors] = Ints{};
      add_steps(whole, reinterpret_cast<const char*>(scales + kVectors * kLanes));
      INTEL_EXT_EACH_SUM(
          sums, sum = to_floats(whole[i][j / kLanes]) * t.row_scales[row + i] * load(scales + j));
    } else {
      INTEL_EXT_EACH_SUM(sums, sum = Vec{});
      add_steps(sums, static_cast<const char*>(t.panel));
    }

    // Adding earlier sums last keeps the rounding error of a long sum near that of one block.
    const int64_t stride = t.sums_stride;
    float* const kept = t.sums + row * stride;
    if (t.accumulate) INTEL_EXT_EACH_SUM(sums, sum += load(kept + i * stride + j));
    if (t.finish) {
      finish_in_registers(*t.finish, row, 0, sums);
    } else {
      INTEL_EXT_EACH_SUM(sums, store(kept + i * stride + j, sum));
    }
  }
  prefetch.address = ahead;
}

struct Table {
  void (*kernels[kArithmetics][kMaxVectors][kMaxRows])(const Tiles&, Span, Prefetch&);
};

template <int kRows = 1, int kVectors = 1>
constexpr Table fill(Table table) {
  table.kernels[kFloats][kVectors - 1][kRows - 1] = multiply_tiles<kRows, kVectors, kFloats>;
  table.kernels[kPairs][kVectors - 1][kRows - 1] =
      multiply_tiles<kRows, kVectors, compiled(kPairs)>;
  table.kernels[kShorts][kVectors - 1][kRows - 1] =
      multiply_tiles<kRows, kVectors, compiled(kShorts)>;
  table.kernels[kVnni][kVectors - 1][kRows - 1] = multiply_tiles<kRows, kVectors, compiled(kVnni)>;
  if constexpr (kRows < tile_rows(kVectors)) {
    return fill<kRows + 1, kVectors>(table);
  } else if constexpr (kVectors < kMaxVectors) {
    return fill<1, kVectors + 1>(table);
  } else {
    return table;
  }
}

constexpr Table kTable = fill({});

template <int kVectors = 1>
INTEL_EXT_INLINE void multiply_by_width(const Tiles& tiles, Prefetch& prefetch) {
  if constexpr (kVectors < kMaxVectors) {
    if (tiles.width != kVectors * kLanes) return multiply_by_width<kVectors + 1>(tiles, prefetch);
  }
  constexpr int64_t kRows = tile_rows(kVectors);
  const Arithmetic kind = tiles.row_scales ? (uses_quads() ? kVnni : kShorts)
                          : tiles.pairs    ? kPairs
                                           : kFloats;
  const auto& kernels = kTable.kernels[kind][kVectors - 1];
  // The last two tiles share what is left evenly: a tile of one row would wait on FMA latency.
  const int64_t extra = tiles.count % kRows;
  int64_t row = extra ? max(0, tiles.count - extra - kRows) : tiles.count;
  if (row > 0) kernels[kRows - 1](tiles, {0, row}, prefetch);
  while (row < tiles.count) {
    const int64_t left = tiles.count - row;
    const int64_t rows = left <= kRows ? left : left / 2;
    kernels[rows - 1](tiles, {row, rows}, prefetch);
    row += rows;
  }
}

}  // namespace

double integer_rate() {
  if (!kHasPairProducts) return 0.25;
  if (uses_quads()) return 2;
  return kLanes == 16 ? 0 : has_fast_short_products() ? 1.45 : 0.8;
}

void multiply(const Tiles& tiles, Prefetch& prefetch) {
  if (tiles.count < kLibraryUnit || !multiply_in_library(tiles)) multiply_by_width(tiles, prefetch);
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
