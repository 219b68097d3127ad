// ROIAlign. In channels-last, channels lie in the lanes, and a box's bins are turned to
// [channel][bin] in the cache. A channels-first image, for a few boxes, is read an element at a
// time.

#include "cpu/detection.h"
#include "cpu/kernels/isa/copy.h"
#include "cpu/kernels/isa/partition.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

constexpr int kVectors = 8;  // in registers at once

template <Dtype kDtype, int kCount>
INTEL_EXT_INLINE void pool_bin(const Regions& r, const char* image, const Bin& down,
                               const Bin& across, int64_t count, float* to) {
  Vec sums[kCount] = {};
  const auto add = [&](int64_t pixel, float weight) INTEL_EXT_ALWAYS {
    const char* from = element(image, kDtype, pixel * (r.channels_last ? r.channels : 1));
    INTEL_EXT_UNROLL
    for (int v = 0; v < kCount; ++v)
      sums[v] += weight * load(element(from, kDtype, v * kLanes), kDtype, count);
  };
  for (const Tap* y = down.begin; y != down.end; ++y) {
    for (const Tap* x = across.begin; x != across.end; ++x) {
      add(y->pixel * r.width + x->pixel, y->weight * x->weight);
    }
  }
  if (down.leaves_image || across.leaves_image) add(0, 0);
  INTEL_EXT_UNROLL
  for (int v = 0; v < kCount; ++v) store(to + v * kLanes, sums[v], Dtype::f32, count);
}

template <Dtype kDtype>
void pool_box(const Regions r, int64_t box, float* sums, float* turned) {
  const Bin *down = bins_of(r, box), *across = down + r.bins_down;
  const int64_t bins = r.bins_down * r.bins_across, pixels = r.height * r.width;
  const char* image = element(r.image, kDtype, int64_t(r.boxes[5 * box]) * pixels * r.channels);
  char* out = element(r.pooled, kDtype, box * r.channels * bins);
  const int64_t block = r.channels_last ? kVectors * kLanes : 1;
  for (int64_t c = 0; c < r.channels; c += block) {
    const int64_t channels = min(block, r.channels - c);
    const char* from = element(image, kDtype, r.channels_last ? c : c * pixels);
    float* to = sums;
    for (const Bin* y = down; y != across; ++y) {
      for (const Bin* x = across; x != across + r.bins_across; ++x, to += block) {
        if (channels == kVectors * kLanes) {
          pool_bin<kDtype, kVectors>(r, from, *y, *x, kLanes, to);
        } else if (channels == 1) {
          pool_bin<kDtype, 1>(r, from, *y, *x, 1, to);
        } else {
          for (int64_t j = 0; j < channels; j += kLanes) {
            pool_bin<kDtype, 1>(r, element(from, kDtype, j), *y, *x, channels - j, to + j);
          }
        }
      }
    }
    if (block > 1)
      transpose_rows({turned, Dtype::f32, bins}, {sums, Dtype::f32, block}, bins, channels);
    convert(element(out, kDtype, c * bins), kDtype, block > 1 ? turned : sums, Dtype::f32,
            channels * bins, Dtype::f32);
  }
}

// For some channels of one image, box by box, so that no two threads write the same element.
void spread_boxes(const Regions r, int64_t index, Span channels, float* widened, float* turned) {
  const int64_t bins = r.bins_down * r.bins_across, pixels = r.height * r.width;
  const int64_t pixel_step = r.channels_last ? r.channels : 1;
  float* const image = static_cast<float*>(r.image) + index * pixels * r.channels +
                       channels.first * (r.channels_last ? 1 : pixels);
  if (r.channels_last) {
    for (int64_t p = 0; p < pixels; ++p)
      __builtin_memset(image + p * pixel_step, 0, channels.count * 4);
  } else {
    __builtin_memset(image, 0, channels.count * pixels * 4);
  }
  for (int64_t box = 0; box < r.count; ++box) {
    if (int64_t(r.boxes[5 * box]) != index) continue;
    const Bin *down = bins_of(r, box), *across = down + r.bins_down;
    convert(widened, Dtype::f32,
            element(r.pooled, r.pooled_dtype, (box * r.channels + channels.first) * bins),
            r.pooled_dtype, channels.count * bins, Dtype::f32);
    transpose_rows({turned, Dtype::f32, channels.count}, {widened, Dtype::f32, bins},
                   channels.count, bins);
    for (int64_t bin = 0; bin < bins; ++bin) {
      const Bin &rows = down[bin / r.bins_across], &columns = across[bin % r.bins_across];
      const float* gradient = turned + bin * channels.count;
      for (const Tap* y = rows.begin; y != rows.end; ++y) {
        for (const Tap* x = columns.begin; x != columns.end; ++x) {
          float* to = image + (y->pixel * r.width + x->pixel) * pixel_step;
          const float weight = y->weight * x->weight;
          int64_t j = 0;
          for (; r.channels_last && j + kLanes <= channels.count; j += kLanes) {
            store(to + j, load(to + j) + weight * load(gradient + j));
          }
          for (; j < channels.count; ++j)
            to[r.channels_last ? j : j * pixels] += weight * gradient[j];
        }
      }
    }
  }
}

int workers_of(const Regions& r, const Threads& threads) {
  const double vectors = r.channels_last ? ceil_div(r.channels, kLanes) : r.channels;
  return workers_for(threads, 30 * vectors * r.count * r.bins_down * r.bins_across);
}

}  // namespace

void roi_align(const Regions& r, const Threads& threads) {
  const int64_t floats = r.bins_down * r.bins_across * kVectors * kLanes;
  parallel(threads, workers_of(r, threads), r.count, [&](Tasks& tasks) {
    float* sums = reinterpret_cast<float*>(scratch(2 * floats * sizeof(float)));
    with_dtype(r.image_dtype, [&](auto dtype) {
      for (int64_t box; (box = tasks.next()) >= 0;)
        pool_box<decltype(dtype)::kDtype>(r, box, sums, sums + floats);
    });
  });
}

void roi_align_backward(const Regions& r, const Threads& threads) {
  const int workers =
      max(workers_of(r, threads),
          workers_for(threads, double(r.batch) * r.channels * r.height * r.width / 4));
  // Whole cache lines, and no more than keep a box's pixels in L2.
  const int64_t block = min(128, round_up(ceil_div(r.channels, ceil_div(workers, r.batch)), 16));
  const int64_t blocks = ceil_div(r.channels, block), floats = r.bins_down * r.bins_across * block;
  parallel(threads, workers, r.batch * blocks, [&](Tasks& tasks) {
    float* widened = reinterpret_cast<float*>(scratch(2 * floats * sizeof(float)));
    for (int64_t task; (task = tasks.next()) >= 0;) {
      const int64_t first = task % blocks * block;
      spread_boxes(r, task / blocks, {first, min(block, r.channels - first)}, widened,
                   widened + floats);
    }
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
