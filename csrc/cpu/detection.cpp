#include "cpu/detection.h"

#include <vector>

namespace intel_ext::cpu {

const Bin* bins_of(const Regions& r, int64_t box) {
  thread_local std::vector<Tap> taps;
  thread_local std::vector<size_t> ends;
  thread_local std::vector<Bin> bins;
  taps.clear();
  ends.clear();
  bins.clear();
  const auto lay_out = [&](const boxes::Side<float>& side, int64_t count) {
    for (int64_t index = 0; index < count; ++index) {
      const size_t own = taps.size();
      // The samples are taken in ascending order, so a pixel that came before is among the last
      // two.
      const auto add = [&](int64_t pixel, float weight) {
        for (size_t i = taps.size(); i > own && i + 2 > taps.size(); --i) {
          if (taps[i - 1].pixel == pixel) return void(taps[i - 1].weight += weight / side.samples);
        }
        taps.push_back({pixel, weight / side.samples});
      };
      int64_t first, end;
      side.near_image(index, first, end);
      bool leaves = end - first < side.samples;
      for (int64_t i = first; i < end; ++i) {
        const auto sample = side.sample(index, side.bin < 0 ? end - 1 - i : i);
        leaves |= !sample.is_inside;
        if (!sample.is_inside) continue;
        add(sample.low, 1 - sample.weight);
        add(sample.high, sample.weight);
      }
      ends.push_back(taps.size());
      bins.push_back({nullptr, nullptr, leaves});
    }
  };
  const float* b = r.boxes + 5 * box;
  lay_out({b[2], b[4], r.bins_down, r.height, r.sampling}, r.bins_down);
  lay_out({b[1], b[3], r.bins_across, r.width, r.sampling}, r.bins_across);
  for (size_t i = 0; i < bins.size(); ++i) {
    bins[i].begin = taps.data() + (i ? ends[i - 1] : 0);
    bins[i].end = taps.data() + ends[i];
  }
  return bins.data();
}

}  // namespace intel_ext::cpu
