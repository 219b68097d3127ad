#include "cpu/kernels/matmul/integer_tile.h"

#include "cpu/kernels/matmul/library_tiles.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// Without VNNI, products are added in pairs in 16 bits. With headroom two such sums can be added
// before they are widened, which takes three multiplies for eight products. Without it, each
// product is widened on its own, which takes eight.
enum class Form { quads, headroom, widened };

constexpr int kPanelsAtOnce = kLanes == 16 ? 4 : 1;

// VNNI needs registers for one quad of the panels. The others need two, and three for products.
constexpr int most_rows(Form form) { return kLanes == 4 ? 2 : form == Form::quads ? 6 : 4; }

template <Form kForm, int kRows, int kVectors>
INTEL_EXT_INLINE void step(Ints (&sums)[kRows][kVectors], const uint8_t* rows, int64_t row_bytes,
                           const int8_t* panel, int64_t panel_stride) {
  const auto weights = [&](Ints(&to)[kVectors], int quad) INTEL_EXT_ALWAYS {
    INTEL_EXT_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      to[j] = pinned(load_ints(panel + j / kPanelVectors * panel_stride + quad * kQuadBytes +
                               j % kPanelVectors * kVectorBytes));
    }
  };
  Ints first[kVectors], second[kVectors];
  if constexpr (kForm == Form::headroom) {
    weights(first, 0);
    weights(second, 1);
    INTEL_EXT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Ints a = broadcast_quad(rows + i * row_bytes);
      const Ints b = broadcast_quad(rows + i * row_bytes + 4);
      INTEL_EXT_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        const Ints pairs = add_shorts(pair_products(a, first[j]), pair_products(b, second[j]));
        sums[i][j] = pinned(sums[i][j] + widen_pairs(pairs));
      }
    }
    return;
  }
  INTEL_EXT_UNROLL
  for (int quad = 0; quad < 2; ++quad) {
    weights(first, quad);
    INTEL_EXT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Ints a = broadcast_quad(rows + i * row_bytes + 4 * quad);
      INTEL_EXT_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        sums[i][j] = kForm == Form::quads ? add_quads(sums[i][j], a, first[j])
                                          : pinned(sums[i][j] + quad_products(a, first[j]));
      }
    }
  }
}

// The rows from `row` on, by the tallest tiles that fit.
template <Form kForm, int kVectors, int kRows = most_rows(kForm)>
void multiply_rows(const IntegerStrip& s, int64_t panel, int64_t row, Prefetch ahead) {
  const int64_t stride = panel_bytes(s.weight->length), row_bytes = s.row_bytes;
  for (; row + kRows <= s.count; row += kRows) {
    Ints sums[kRows][kVectors];
    INTEL_EXT_UNROLL
    for (int n = 0; n < kRows * kVectors; ++n) sums[n / kVectors][n % kVectors] = Ints{};
    const int8_t* weights = s.weight->levels + (s.first_panel + panel) * stride;
    const uint8_t* rows = s.rows + row * row_bytes;
    const uint8_t* const end = rows + round_up(s.weight->length, kOctet);
    do {
      __builtin_prefetch(ahead.address, 0, 2);
      ahead.address += ahead.per_step;
      step<kForm>(sums, rows, row_bytes, weights, stride);
      weights += 2 * kQuadBytes;
      rows += kOctet;
    } while (rows != end);
    int32_t* to = s.sums + row * kIntegerStrip + panel * kPanelOutputs;
    INTEL_EXT_UNROLL
    for (int n = 0; n < kRows * kVectors; ++n) {
      const int i = n / kVectors, j = n % kVectors;
      store(to + i * kIntegerStrip + j * kLanes, (Vec)sums[i][j]);
    }
  }
  if constexpr (kRows > 1) {
    if (row < s.count) multiply_rows<kForm, kVectors, kRows / 2>(s, panel, row, ahead);
  }
}

// The panels from `panel` on. The tiles of each share out the prefetching of the next.
template <Form kForm, int kPanels = kPanelsAtOnce>
void multiply_panels(const IntegerStrip& s, int64_t panel = 0) {
  const IntegerWeight& w = *s.weight;
  const int64_t stride = panel_bytes(w.length);
  const int64_t all_bytes = w.groups * ceil_div(w.outputs, kPanelOutputs) * stride;
  const int64_t steps = ceil_div(w.length, kOctet) * ceil_div(s.count, most_rows(kForm));
  for (; panel + kPanels <= s.panels; panel += kPanels) {
    const int64_t next = (s.first_panel + panel + kPanels) * stride;
    multiply_rows<kForm, kPanels * kPanelVectors>(
        s, panel, 0, prefetch_of(w.levels, all_bytes, next, kPanels * stride, steps));
  }
  if constexpr (kPanels > 1) multiply_panels<kForm, kPanels / 2>(s, panel);
}

}  // namespace

void multiply(const IntegerStrip& strip) {
  if (multiply_in_library(strip)) return;
  if constexpr (kHasPairProducts || kHasDots) {
    if (!uses_quads()) {
      return strip.has_headroom && kHasPairProducts ? multiply_panels<Form::headroom>(strip)
                                                    : multiply_panels<Form::widened>(strip);
    }
  }
  multiply_panels<Form::quads>(strip);
}

void survey(const IntegerWeight& w, Survey* found) {
  int32_t* totals = reinterpret_cast<int32_t*>(found + 1);
  const int64_t panels = ceil_div(w.outputs, kPanelOutputs);
  const Ints ones = Ints{} + 0x01010101;
  Ints too_large = {};
  for (int64_t panel = 0; panel < w.groups * panels; ++panel) {
    for (int lane = 0; lane < kPanelOutputs; lane += kLanes) {
      const int8_t* at = w.levels + panel * panel_bytes(w.length) + 4 * lane;
      Ints total = {};
      for (int64_t k = 0; k < w.length; k += kOctet, at += 2 * kQuadBytes) {
        Shorts all = {}, negative = {};
        for (int quad = 0; quad < 2; ++quad) {
          const Ints levels = load_ints(at + quad * kQuadBytes);
          all += (Shorts)pair_products(ones, levels);
          negative += (Shorts)pair_products(levels >> 7 & ones, levels);
        }
        // 255 * 128 fits in 16 bits.
        too_large |= (Ints)((all - negative > 128) | (negative < -128));
        total += widen_pairs((Ints)all);
      }
      const int64_t output = panel % panels * kPanelOutputs + lane;
      if (output < w.outputs) {
        store(totals + panel / panels * w.outputs + output, (Vec)total, Dtype::f32,
              w.outputs - output);
      }
    }
  }
  found->has_headroom = !any_lane(too_large != 0);
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
