// Pooling in channels-last, and the gate that squeeze-and-excite makes of it.

#include "cpu/kernels/isa/elements.h"
#include "cpu/kernels/isa/partition.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

constexpr int kVectorsAtOnce = 4;

// Calls `body(vectors, channel, count)` for several whole vectors at a time, and then for the rest.
template <class Body>
INTEL_EXT_INLINE void for_channels(Span channels, const Body& body) {
  const int64_t end = channels.first + channels.count;
  int64_t j = channels.first;
  for (; j + kVectorsAtOnce * kLanes <= end; j += kVectorsAtOnce * kLanes) {
    body.template operator()<kVectorsAtOnce>(j, kLanes);
  }
  for (; j < end; j += kLanes) body.template operator()<1>(j, end - j);
}

// The input positions of an output's window.
Span window(const Axis& a, int64_t output) {
  int64_t first = output * a.stride - a.padding;
  int64_t last = first + (a.kernel - 1) * a.dilation;
  if (first >= 0 && last < a.input) return {first, a.kernel};
  if (first < 0) first += round_up(-first, a.dilation);
  return {first, first < a.input ? (min(last, a.input - 1) - first) / a.dilation + 1 : 0};
}

// How many positions of an output's window lie inside the padded input.
int64_t padded_window(const Axis& a, int64_t output) {
  return min(a.kernel, a.input + 2 * a.padding - output * a.stride);
}

template <Dtype kDtype, bool kMaximum>
void pool_row(const Pooling p, int64_t row) {
  const Span rows = window(p.height, row % p.height.output);
  const int64_t image = row / p.height.output;
  const int64_t row_step = p.height.dilation * p.width.input * p.channels;
  const int64_t column_step = p.width.dilation * p.channels;
  const int64_t padded_rows = padded_window(p.height, row % p.height.output);
  for (int64_t x = 0; x < p.width.output; ++x) {
    const Span columns = window(p.width, x);
    const int64_t corner =
        ((image * p.height.input + rows.first) * p.width.input + columns.first) * p.channels;
    const int64_t size =
        p.padding_counts ? padded_rows * padded_window(p.width, x) : rows.count * columns.count;
    const float factor = kMaximum ? 1 : 1.f / (p.divisor ? p.divisor : size);
    char* out = element(p.out, kDtype, (row * p.width.output + x) * p.channels);
    for_channels({0, p.channels}, [&]<int kVectors>(int64_t j, int64_t count) INTEL_EXT_ALWAYS {
      Vec pooled[kVectors];
      Ints is_nan[kVectors];
      INTEL_EXT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        pooled[v] = splat(kMaximum ? -__builtin_inff() : 0);
        is_nan[v] = Ints{};
      }
      for (int64_t i = 0; i < rows.count; ++i) {
        int64_t at = corner + i * row_step + j;
        for (int64_t n = columns.count; n > 0; --n, at += column_step) {
          INTEL_EXT_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const Vec value = load(element(p.input, kDtype, at + v * kLanes), kDtype, count);
            pooled[v] = kMaximum ? at_least(pooled[v], value) : pooled[v] + value;
            if (kMaximum) is_nan[v] |= value != value;
          }
        }
      }
      // All bits set is a NaN.
      INTEL_EXT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec result = kMaximum ? (Vec)((Ints)pooled[v] | is_nan[v]) : pooled[v] * factor;
        store(element(out, kDtype, j + v * kLanes), result, kDtype, count);
      }
    });
  }
}

template <bool kMaximum>
void pool(const Pooling& p, const Threads& threads) {
  const int64_t rows = p.batch * p.height.output;
  const double reads = double(rows) * p.width.output * p.height.kernel * p.width.kernel;
  parallel(threads, workers_for(threads, 3 * reads * ceil_div(p.channels, kLanes)), rows,
           [&](Tasks& tasks) {
             with_dtype(p.dtype, [&](auto dtype) {
               for (int64_t row; (row = tasks.next()) >= 0;)
                 pool_row<decltype(dtype)::kDtype, kMaximum>(p, row);
             });
           });
}

// Sums of this many are added to a total in double, so that the error does not grow with the image.
constexpr int64_t kPixelsAtOnce = 64;
constexpr int64_t kMostChannels = 512;
typedef double Doubles __attribute__((vector_size(2 * kVectorBytes)));

template <Dtype kDtype>
void mean_of(const Pooling p, int64_t image, Span channels) {
  const int64_t pixels = p.height.input * p.width.input;
  Doubles totals[kMostChannels / kLanes] = {};
  for (int64_t first = 0; first < pixels; first += kPixelsAtOnce) {
    for_channels(channels, [&]<int kVectors>(int64_t j, int64_t count) INTEL_EXT_ALWAYS {
      Vec sums[kVectors] = {};
      int64_t at = (image * pixels + first) * p.channels + j;
      for (int64_t n = min(kPixelsAtOnce, pixels - first); n > 0; --n, at += p.channels) {
        INTEL_EXT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[v] += load(element(p.input, kDtype, at + v * kLanes), kDtype, count);
        }
      }
      INTEL_EXT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        totals[(j - channels.first) / kLanes + v] += __builtin_convertvector(sums[v], Doubles);
      }
    });
  }
  for (int64_t j = 0; j < channels.count; j += kLanes) {
    const Vec total = __builtin_convertvector(totals[j / kLanes], Vec);
    store(element(p.out, kDtype, image * p.channels + channels.first + j),
          total / static_cast<float>(p.divisor ? p.divisor : pixels), kDtype, channels.count - j);
  }
}

}  // namespace

void max_pool(const Pooling& p, const Threads& threads) { pool<true>(p, threads); }
void average_pool(const Pooling& p, const Threads& threads) { pool<false>(p, threads); }

void mean_pool(const Pooling& p, const Threads& threads) {
  const int64_t vectors = ceil_div(p.channels, kLanes);
  const int workers =
      workers_for(threads, 3.0 * p.batch * p.height.input * p.width.input * vectors);
  // Whole cache lines, or two workers would both fetch each.
  const int64_t width =
      min(kMostChannels, round_up(ceil_div(p.channels, ceil_div(workers, p.batch)), 32));
  const int64_t across = ceil_div(p.channels, width);
  parallel(threads, workers, p.batch * across, [&](Tasks& tasks) {
    with_dtype(p.dtype, [&](auto dtype) {
      for (int64_t task; (task = tasks.next()) >= 0;) {
        const int64_t first = task % across * width;
        mean_of<decltype(dtype)::kDtype>(p, task / across, {first, min(width, p.channels - first)});
      }
    });
  });
}

void gate(const Pooling& shared, const Threads& threads) {
  const int64_t rows = shared.batch * shared.height.input;
  const double vectors = double(rows) * shared.width.input * ceil_div(shared.channels, kLanes);
  parallel(threads, workers_for(threads, 4 * vectors), rows, [&](Tasks& tasks) {
    with_dtype(shared.dtype, [&tasks, p = shared](auto dtype) {
      for (int64_t row; (row = tasks.next()) >= 0;) {
        const char* factor = element(p.factors, dtype, row / p.height.input * p.channels);
        for (int64_t pixel = row * p.width.input; pixel < (row + 1) * p.width.input; ++pixel) {
          for_channels({0, p.channels},
                       [&]<int kVectors>(int64_t j, int64_t count) INTEL_EXT_ALWAYS {
                         INTEL_EXT_UNROLL
                         for (int v = 0; v < kVectors; ++v, j += kLanes) {
                           const int64_t at = pixel * p.channels + j;
                           const Vec product = load(element(p.input, dtype, at), dtype, count) *
                                               load(element(factor, dtype, j), dtype, count);
                           store(element(p.out, dtype, at), product, dtype, count);
                         }
                       });
        }
      }
    });
  });
}

void max_pool_bytes(const Pooling& p, const Threads& threads) {
  typedef uint8_t Lanes __attribute__((vector_size(kVectorBytes)));
  const int64_t rows = p.batch * p.height.output;
  const double reads = double(rows) * p.width.output * p.height.kernel * p.width.kernel;
  const int workers = workers_for(threads, 3 * reads * ceil_div(p.channels, kVectorBytes));
  parallel(threads, workers, rows, [&](Tasks& tasks) {
    const Axis down = p.height, across = p.width;
    const int64_t channels = p.channels;
    for (int64_t row; (row = tasks.next()) >= 0;) {
      const uint8_t* image = static_cast<const uint8_t*>(p.input) +
                             row / down.output * down.input * across.input * channels;
      const Span ys = window(down, row % down.output);
      for (int64_t x = 0; x < across.output; ++x) {
        const Span xs = window(across, x);
        uint8_t* out = static_cast<uint8_t*>(p.out) + (row * across.output + x) * channels;
        const auto pool = [&]<class T>(int64_t j, T most) INTEL_EXT_ALWAYS {
          for (int64_t i = 0; i < ys.count; ++i) {
            int64_t at = ((ys.first + i * down.dilation) * across.input + xs.first) * channels + j;
            for (int64_t n = xs.count; n > 0; --n, at += across.dilation * channels) {
              T value;
              __builtin_memcpy(&value, image + at, sizeof value);
              most = value > most ? value : most;
            }
          }
          __builtin_memcpy(out + j, &most, sizeof most);
        };
        int64_t j = 0;
        for (; j + kVectorBytes <= channels; j += kVectorBytes) pool(j, Lanes{});
        for (; j < channels; ++j) pool(j, uint8_t{});
      }
    }
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
