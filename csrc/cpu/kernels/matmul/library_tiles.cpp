#include "cpu/kernels/matmul/library_tiles.h"

#include "cpu/library_tile.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

constexpr int64_t kMostColumns = max(kMaxVectors * kLanes, kIntegerStrip);

// `panels` of `t.width` columns each lie `panel_bytes` apart. `use(row, panel, sums)` gets each
// row.
template <class Use>
bool multiply_bands(Operands operands, const Tiles& t, int64_t panels, int64_t panel_bytes,
                    const Use& use) {
  const LibraryTile* const library = t.count >= kLibraryUnit ? library_tile(operands) : nullptr;
  int64_t total = 0;
  for (int64_t i = 0; library && i < t.run_count; ++i) total += t.runs[i].steps;
  if (total < kLibraryUnit) return false;

  alignas(kCacheLine) char left[kLibraryRows][kLibraryRowSteps * kStepBytes];
  alignas(kCacheLine) char last_steps[kLibraryUnit * kMostColumns * kStepBytes];
  alignas(kCacheLine) float sums[kLibraryRows * kMostColumns];
  const int64_t step_bytes = t.width * kStepBytes;  // of a panel
  for (int64_t first = 0; first < t.count; first += kLibraryRows) {
    const int64_t count = min(kLibraryRows, t.count - first), rows = round_up(count, kLibraryUnit);
    const Run* run = t.runs;
    for (int64_t done = 0, taken = 0; done < total;) {
      const int64_t left_over = total - done, whole = left_over / kLibraryUnit * kLibraryUnit;
      const int64_t steps = whole ? min(whole, kLibrarySteps) : left_over;
      // The runs are joined, since the panel has their steps end to end.
      for (int64_t at = 0, length; at < steps; at += length, taken += length) {
        if (taken == run->steps) ++run, taken = 0;
        length = min(steps - at, run->steps - taken);
        for (int64_t i = 0; i < count; ++i) {
          const char* from =
              t.rows ? t.rows[first + i]
                     : static_cast<const char*>(t.first_row) + (first + i) * t.row_bytes;
          from += run->offset + taken * t.step_bytes;
          if (t.step_bytes == kStepBytes) {
            __builtin_memcpy(left[i] + at * kStepBytes, from, length * kStepBytes);
            continue;
          }
          for (int64_t k = 0; k < length; ++k)
            __builtin_memcpy(left[i] + (at + k) * kStepBytes, from + k * t.step_bytes, kStepBytes);
        }
      }
      const int64_t padded = round_up(steps, kLibraryUnit);
      for (int64_t i = 0; i < rows; ++i) {
        const int64_t filled = i < count ? steps : 0;
        __builtin_memset(left[i] + filled * kStepBytes, 0, (padded - filled) * kStepBytes);
      }
      for (int64_t p = 0; p < panels; ++p) {
        const char* panel = static_cast<const char*>(t.panel) + p * panel_bytes + done * step_bytes;
        if (padded > steps) {
          __builtin_memcpy(last_steps, panel, steps * step_bytes);
          __builtin_memset(last_steps + steps * step_bytes, 0, (padded - steps) * step_bytes);
          panel = last_steps;
        }
        library->multiply(
            {operands, rows, t.width, padded, left, panel, sums + p * rows * t.width, done > 0});
      }
      done += steps;
    }
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t p = 0; p < panels; ++p) use(first + i, p, sums + (p * rows + i) * t.width);
    }
  }
  library->release(operands);
  return true;
}

}  // namespace

bool multiply_in_library(const Tiles& t) {
  const auto use = [&](int64_t row, int64_t, const float* sums) {
    for (int64_t j = 0; j < t.width; j += kLanes) {
      Vec sum[1][1] = {{load(sums + j)}};
      if (t.accumulate) sum[0][0] += load(t.sums + row * t.sums_stride + j);
      t.finish ? finish_in_registers(*t.finish, row, j, sum)
               : store(t.sums + row * t.sums_stride + j, sum[0][0]);
    }
  };
  const Operands operands = t.pairs && kNativeBf16 ? Operands::bf16 : Operands::f32;
  return !t.row_scales && multiply_bands(operands, t, 1, 0, use);
}

bool multiply_in_library(const IntegerStrip& s) {
  const int64_t stride = panel_bytes(s.weight->length);
  const Run run = {0, round_up(s.weight->length, kOctet) / kStepBytes};
  Tiles t = {};
  t.first_row = s.rows, t.row_bytes = s.row_bytes, t.count = s.count, t.runs = &run;
  t.panel = s.weight->levels + s.first_panel * stride, t.width = kPanelOutputs;
  return multiply_bands(Operands::bytes, t, s.panels, stride,
                        [&](int64_t row, int64_t panel, const void* sums) {
                          __builtin_memcpy(s.sums + row * kIntegerStrip + panel * kPanelOutputs,
                                           sums, kPanelOutputs * sizeof(int32_t));
                        });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
