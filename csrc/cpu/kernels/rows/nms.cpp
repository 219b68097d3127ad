// Greedy non-maximum suppression. The boxes kept so far lie in the lanes.
//
// A batch of candidates is tried against the earlier batches' boxes by all threads. Those that pass
// are then tried, in order, against what their own batch has added.

#include "cpu/detection.h"
#include "cpu/kernels/isa/elements.h"
#include "cpu/kernels/isa/partition.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

constexpr int64_t kBatch = 256;
constexpr int64_t kCandidatesAtOnce = 8;
// The lanes are looked at after this many kept boxes.
constexpr int64_t kStretch = 16 * kLanes;

// Keeps a product from being fused into a later sum, which would round it otherwise than stock.
INTEL_EXT_INLINE Vec rounded(Vec x) {
#ifdef __aarch64__
  asm("" : "+w"(x));
#endif
  return in_register(x);
}

INTEL_EXT_INLINE Vec area_of(const float* b) { return rounded(splat(b[2] - b[0]) * (b[3] - b[1])); }

bool is_suppressed(const Suppression& s, const float* box, int64_t first, int64_t end) {
  const int64_t stride = s.count + kChannelPadding;
  const Vec x1 = splat(box[0]), y1 = splat(box[1]), x2 = splat(box[2]), y2 = splat(box[3]);
  const Vec area = area_of(box), threshold = splat(s.threshold);
  while (first < end) {
    Ints found = {};
    for (const int64_t stop = min(end, first + kStretch); first < stop; first += kLanes) {
      const auto kept = [&](int i)
                            INTEL_EXT_ALWAYS { return load(s.workspace + i * stride + first); };
      // As with std::min and std::max, the first operand comes back if either is NaN.
      const Vec width = at_least(Vec{}, at_most(kept(2), x2) - at_least(kept(0), x1));
      const Vec height = at_least(Vec{}, at_most(kept(3), y2) - at_least(kept(1), y1));
      const Vec shared = rounded(width * height);
      found |= (shared / (kept(4) + area - shared) > threshold) &
               (lane_numbers() < int32_t(stop - first));
    }
    if (any_lane(found)) return true;
  }
  return false;
}

}  // namespace

int64_t nms(const Suppression& s, const Threads& threads) {
  const int64_t stride = s.count + kChannelPadding;
  int64_t kept = 0;
  for (int64_t first = 0; first < s.count; first += kBatch) {
    const int64_t count = min(kBatch, s.count - first), earlier = kept;
    const auto box = [&](int64_t i) { return s.boxes + 4 * s.order[first + i]; };
    bool dropped[kBatch];
    parallel(threads, workers_for(threads, 6.0 * count * earlier / kLanes),
             ceil_div(count, kCandidatesAtOnce), [&](Tasks& tasks) {
               for (int64_t task; (task = tasks.next()) >= 0;) {
                 for (int64_t i = task * kCandidatesAtOnce;
                      i < min(count, (task + 1) * kCandidatesAtOnce); ++i) {
                   dropped[i] = is_suppressed(s, box(i), 0, earlier);
                 }
               }
             });
    for (int64_t i = 0; i < count; ++i) {
      if (dropped[i] || is_suppressed(s, box(i), earlier, kept)) continue;
      for (int j = 0; j < 4; ++j) s.workspace[j * stride + kept] = box(i)[j];
      s.workspace[4 * stride + kept] = area_of(box(i))[0];
      s.kept[kept++] = s.order[first + i];
    }
  }
  return kept;
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
