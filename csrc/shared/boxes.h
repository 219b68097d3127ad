// The geometry of ROIAlign, for the CPU and for GPUs. Each formula keeps
// torchvision's order of operations, on which a sample at an image's edge depends.
#pragma once

#include <cmath>
#include <cstdint>

#include "shared/anywhere.h"

namespace intel_ext::boxes {

struct Sampling {
  double scale;   // from the boxes' coordinates to the image's
  int64_t ratio;  // samples along a bin's side; about one a pixel if it is not above 0
  bool aligned;
};

// A point between two pixels of an axis.
template <class Real>
struct Sample {
  bool is_inside;
  int64_t low, high;
  Real weight;  // of `high`
};

// One side of a box, cut into bins.
template <class Real>
struct Side {
  INTEL_EXT_ANYWHERE Side(Real from, Real to, int64_t bins, int64_t pixels, const Sampling& s)
      : size(pixels) {
    const Real offset = s.aligned ? 0.5 : 0;
    start = from * Real(s.scale) - offset;
    Real length = to * Real(s.scale) - offset - start;
    if (!s.aligned && length < 1) length = 1;
    bin = length / bins;
    samples = s.ratio > 0                        ? s.ratio
              : bin > 0 && bin < Real(INT32_MAX) ? int64_t(std::ceil(bin))
                                                 : 0;
  }

  // The samples of a bin that may lie inside the image. A vast box has vastly more.
  INTEL_EXT_ANYWHERE void near_image(int64_t index, int64_t& first, int64_t& end) const {
    first = 0;
    end = samples;
    const double step = double(bin) / samples, origin = start + index * bin;
    if (samples <= 2 * size + 8 || !(step >= 0.5) || !std::isfinite(origin + step)) return;
    first = int64_t(std::fmin(std::fmax((-2 - origin) / step - 2, 0.0), double(samples)));
    end = int64_t(std::fmin(std::fmax((size + 1 - origin) / step + 2, 0.0), double(samples)));
  }

  INTEL_EXT_ANYWHERE Sample<Real> sample(int64_t index, int64_t i) const {
    Real at = start + index * bin + Real(i + 0.5f) * bin / Real(samples);
    if (at < -1 || at > size) return {false, 0, 0, 0};
    if (at != at) return {true, 0, 0, at};
    if (at < 0) at = 0;
    const int64_t low = int64_t(at);
    if (low >= size - 1) return {true, size - 1, size - 1, 0};
    return {true, low, low + 1, at - low};
  }

  int64_t size;
  Real start;
  Real bin;
  int64_t samples;  // in each bin
};

}  // namespace intel_ext::boxes
