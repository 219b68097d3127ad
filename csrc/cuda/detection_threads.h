// What one thread or warp does in ROIAlign and NMS. layer_threads.h describes the form.
#pragma once

#include "cuda/elements.h"

namespace intel_ext::cuda {

INTEL_EXT_ANYWHERE void add_to(float* total, float x) {
#if defined(__CUDA_ARCH__)
  atomicAdd(total, x);
#else
  *total += x;
#endif
}

INTEL_EXT_ANYWHERE int64_t words_for(int64_t bits) { return (bits + 63) / 64; }

inline int64_t count_of(const RoiAlign& r) {
  return r.count * r.channels * r.bins_down * r.bins_across;
}
inline int64_t count_of(const Overlaps& o) { return o.count * words_for(o.count); }
inline int64_t count_of(const Suppression&) { return 1; }

// One bin of one channel.
template <class Warp>
INTEL_EXT_ANYWHERE void run(const RoiAlign& r, int64_t index, const Warp&) {
  const int64_t bins = r.bins_down * r.bins_across;
  const int64_t bin_x = index % r.bins_across, bin_y = index % bins / r.bins_across;
  const float* box = r.boxes + index / bins / r.channels * 5;
  if (!(box[0] > -1 && box[0] < r.batch)) return;
  const int64_t plane = int64_t(box[0]) * r.strides[0] + index / bins % r.channels * r.strides[1];
  const boxes::Side<float> down(box[2], box[4], r.bins_down, r.height, r.sampling);
  const boxes::Side<float> across(box[1], box[3], r.bins_across, r.width, r.sampling);
  const float share = 1 / fmaxf(float(down.samples) * across.samples, 1);
  const float gradient = r.backward ? value_or(r.pooled, index, 0) * share : 0;
  int64_t first_y, end_y, first_x, end_x;
  down.near_image(bin_y, first_y, end_y);
  across.near_image(bin_x, first_x, end_x);

  float total = 0;
  for (int64_t i = first_y; i < end_y; ++i) {
    const auto y = down.sample(bin_y, i);
    for (int64_t j = first_x; y.is_inside && j < end_x; ++j) {
      const auto x = across.sample(bin_x, j);
      for (int corner = 0; x.is_inside && corner < 4; ++corner) {
        const bool lower = corner & 2, right = corner & 1;
        const int64_t at = plane + (lower ? y.high : y.low) * r.strides[2] +
                           (right ? x.high : x.low) * r.strides[3];
        const float weight = (lower ? y.weight : 1 - y.weight) * (right ? x.weight : 1 - x.weight);
        if (r.backward) {
          add_to(static_cast<float*>(r.image.data) + at, weight * gradient);
        } else {
          total += weight * value_or(r.image, at, 0);
        }
      }
    }
  }
  if (!r.backward) store(r.pooled, index, Floats<1>{{total * share}});
}

// One word of one row.
template <class Warp>
INTEL_EXT_ANYWHERE void run(const Overlaps& o, int64_t index, const Warp&) {
  const int64_t row = index / words_for(o.count), first = index % words_for(o.count) * 64;
  const float* a = o.boxes + 4 * row;
  uint64_t bits = 0;
  for (int64_t j = first > row ? first : row + 1; j < first + 64 && j < o.count; ++j) {
    const float* b = o.boxes + 4 * j;
    const auto shared_side = [&](int axis) {
      const float length =
          (b[axis + 2] < a[axis + 2] ? b : a)[axis + 2] - (b[axis] > a[axis] ? b : a)[axis];
      return length > 0 ? length : 0;
    };
    const float shared = shared_side(0) * shared_side(1);
    const float areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]);
    if (shared / (areas - shared) > o.threshold) bits |= uint64_t{1} << (j - first);
  }
  o.bits[index] = bits;
}

// A row has no bit for its own box or an earlier one, so no lane changes the bit that is being
// read.
template <class Warp>
INTEL_EXT_ANYWHERE void run(const Suppression& s, int64_t, const Warp& warp) {
  const int64_t words = words_for(s.count);
  for (int64_t box = 0; box < s.count; ++box) {
    if (s.dropped[box / 64] >> (box % 64) & 1) continue;
    warp.each([&](int lane) {
      for (int64_t word = box / 64 + lane; word < words; word += kWarp)
        s.dropped[word] |= s.overlaps[box * words + word];
    });
  }
}

}  // namespace intel_ext::cuda
