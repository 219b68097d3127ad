#include "cpu/kernels/matmul/operands.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// Step `step` of the lines from `first` on, where lines are adjacent.
template <Dtype kDtype>
INTEL_EXT_INLINE Vec step_across(const Lines& l, int64_t first, int64_t step) {
  const auto get = [&](int64_t at) INTEL_EXT_ALWAYS {
    return load(element(l.data, kDtype, at * l.element_stride + first), kDtype, l.count - first);
  };
  if constexpr (!uses_pairs(kDtype)) return get(step);
  return pair_up(get(2 * step), 2 * step + 1 < l.length ? get(2 * step + 1) : Vec{});
}

// The steps from `first` on of one line, whose elements are adjacent.
template <Dtype kDtype>
INTEL_EXT_INLINE Vec steps_along(const Lines& l, int64_t line, int64_t first) {
  if constexpr (!uses_pairs(kDtype)) {
    return load(element(l.data, kDtype, line * l.line_stride + first), kDtype, l.length - first);
  }
  const char* from = element(l.data, kDtype, line * l.line_stride + 2 * first);
  const int64_t left = l.length - 2 * first;
  if (left >= 2 * kLanes) return load(from);
  Vec pairs = {};
  __builtin_memcpy(&pairs, from, left * size_of(kDtype));
  return pairs;
}

template <Dtype kDtype>
void stage_rows_as(const Lines l, float* to, int64_t stride) {
  const int64_t steps = steps_for(l.length, kDtype);
  if (l.element_stride == 1) {
    for (int64_t line = 0; line < l.count; ++line, to += stride) {
      for (int64_t k = 0; k < steps; k += kLanes) store(to + k, steps_along<kDtype>(l, line, k));
    }
    return;
  }
  for (int64_t k = 0; k < steps; k += kLanes) {
    for (int64_t line = 0; line < l.count; line += kLanes) {
      Vec square[kLanes];
      INTEL_EXT_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        square[i] = k + i < steps ? step_across<kDtype>(l, line, k + i) : Vec{};
      }
      transpose_square(square);
      INTEL_EXT_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (line + i < l.count) store(to + (line + i) * stride + k, square[i]);
      }
    }
  }
}

template <Dtype kDtype>
void stage_panel_as(const Lines l, float* to, int64_t width) {
  const int64_t steps = steps_for(l.length, kDtype);
  if (l.element_stride != 1) {
    for (int64_t k = 0; k < steps; ++k, to += width) {
      for (int64_t line = 0; line < width; line += kLanes) {
        store(to + line, line < l.count ? step_across<kDtype>(l, line, k) : Vec{});
      }
    }
    return;
  }
  for (int64_t line = 0; line < width; line += kLanes) {
    for (int64_t k = 0; k < steps; k += kLanes) {
      Vec square[kLanes];
      INTEL_EXT_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        square[i] = line + i < l.count ? steps_along<kDtype>(l, line + i, k) : Vec{};
      }
      transpose_square(square);
      INTEL_EXT_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (k + i < steps) store(to + (k + i) * width + line, square[i]);
      }
    }
  }
}

}  // namespace

void stage_rows(const Lines& lines, float* to, int64_t stride) {
  with_dtype(lines.dtype,
             [&](auto dtype) { stage_rows_as<decltype(dtype)::kDtype>(lines, to, stride); });
}

void stage_panel(const Lines& lines, float* to, int64_t width) {
  with_dtype(lines.dtype,
             [&](auto dtype) { stage_panel_as<decltype(dtype)::kDtype>(lines, to, width); });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
