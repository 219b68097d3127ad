#include "cpu/kernels/matmul/scaled.h"

#include "cpu/kernels/isa/bytes.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

template <Dtype kDtype, bool kBalanced>
bool scale_rows_as(const Rows from, int64_t rows, int64_t length, const float* balance,
                   const ScaledRows to) {
  // Calls `body(position, low, high)` for each two vectors of a row.
  const auto walk = [&](int64_t row, const auto& body) INTEL_EXT_ALWAYS {
    const char* start = element(from.data, kDtype, row * from.stride);
    const auto get = [&](int64_t k, int64_t count) INTEL_EXT_ALWAYS {
      const Vec x = load(element(start, kDtype, k), kDtype, count);
      return kBalanced ? x * load(balance + k, Dtype::f32, count) : x;
    };
    int64_t k = 0;
    for (; k + 2 * kLanes <= length; k += 2 * kLanes)
      body(k, get(k, kLanes), get(k + kLanes, kLanes));
    if (const int64_t left = length - k; left > 0)
      body(k, get(k, left), left > kLanes ? get(k + kLanes, left - kLanes) : Vec{});
  };

  // Several rows share the slow steps, up to what stays in L1 for the second pass.
  const int64_t at_once = clamp(16384 / (length * size_of(kDtype)), 1, kLanes);
  for (int64_t first = 0; first < rows; first += at_once) {
    const int64_t count = min(at_once, rows - first);
    Vec squares[kLanes];
    for (int64_t i = 0; i < kLanes; ++i) {
      Vec even = {}, odd = {};
      if (i < count) {
        walk(first + i, [&](int64_t, Vec low, Vec high) INTEL_EXT_ALWAYS {
          even += low * low;
          odd += high * high;
        });
      }
      squares[i] = even + odd;
    }
    const Vec sums = sum_each(squares);
    const Ints ordinary = sums >= 0x1p-100f && sums <= 0x1p100f;
    const Vec norms = square_root(ordinary ? sums : splat(1));
    const Vec scales = ordinary ? norms * (1 / kRowNorm) : Vec{}, factors = kRowNorm / norms;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = first + i;
      if (!ordinary[i]) {
        Ints filled = {};
        walk(row, [&](int64_t, Vec low, Vec high) { filled |= (low != 0.f) | (high != 0.f); });
        if (any_lane(filled)) return false;
      }
      to.scales[row * to.scale_stride] = scales[i];
      const Vec factor = splat(factors[i]);
      char* out = to.data + row * to.row_bytes;
      walk(row, [&](int64_t k, Vec low, Vec high) INTEL_EXT_ALWAYS {
        store(out + 2 * k, (Vec)to_shorts(to_nearest(low * factor), to_nearest(high * factor)));
      });
    }
  }
  return true;
}

}  // namespace

bool scale_rows(const Rows& from, int64_t rows, int64_t length, const float* balance,
                const ScaledRows& to) {
  bool done = false;
  with_dtype(from.dtype, [&](auto dtype) {
    constexpr Dtype kDtype = decltype(dtype)::kDtype;
    done = (balance ? scale_rows_as<kDtype, true>
                    : scale_rows_as<kDtype, false>)(from, rows, length, balance, to);
  });
  return done;
}

Ints scale_lanes(const float* from, int64_t from_stride, int64_t length, float* to,
                 int64_t to_stride, float norm) {
  // Calls `body(step, low, high)` for each pair of elements.
  const auto walk = [&](const auto& body) INTEL_EXT_ALWAYS {
    const float* at = from;
    for (int64_t step = 0; step < length / 2; ++step, at += 2 * from_stride)
      body(step, load(at), load(at + from_stride));
    if (length % 2) body(length / 2, load(at), Vec{});
  };
  Ints largest = {};  // as bits, so that NaN wins
  walk([&](int64_t, Vec low, Vec high) INTEL_EXT_ALWAYS {
    const Ints a = (Ints)absolute(low), b = (Ints)absolute(high), larger = a > b ? a : b;
    largest = larger > largest ? larger : largest;
  });
  // Relative to it, no square overflows and none that matters underflows.
  const Vec peak = at_least((Vec)largest, splat(0x1p-100f)), unit = 1.f / peak;
  Vec squares = {}, bulk = {};  // the second of those under an eighth of it
  walk([&](int64_t, Vec low, Vec high) INTEL_EXT_ALWAYS {
    const Vec a = (low * unit) * (low * unit), b = (high * unit) * (high * unit);
    squares += a + b;
    bulk += (a < 1.f / 64 ? a : Vec{}) + (b < 1.f / 64 ? b : Vec{});
  });
  const Vec step_size = at_least(square_root(squares) * (1 / norm), splat(1 / kRowNorm));
  const Vec scale = peak * step_size, factor = 1.f / scale;

  Ints lost = {};
  walk([&](int64_t step, Vec low, Vec high) INTEL_EXT_ALWAYS {
    const Ints a = to_nearest(low * factor), b = to_nearest(high * factor);
    lost |= (a == 0 && low != 0.f) | (b == 0 && high != 0.f);
    store(to + (step + 1) * to_stride, (Vec)(((Bits)a & 0xffff) | (Bits)b << 16));
  });
  store(to, largest == 0 ? Vec{} : scale);
  return (bulk > 0.f || lost) && bulk < (128.f * 128 * length) * step_size * step_size;
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
