// What the kernels of ROIAlign and non-maximum suppression compute.
#pragma once

#include "cpu/kernels.h"
#include "shared/boxes.h"

namespace intel_ext::cpu {

struct Regions {
  void* image;  // dense; in the backward pass it is fp32
  Dtype image_dtype;
  bool channels_last;
  int64_t batch;
  int64_t channels;
  int64_t height;
  int64_t width;
  const float* boxes;  // [box][image, x1, y1, x2, y2]
  int64_t count;
  void* pooled;  // [box][channel][bin down][bin across]
  Dtype pooled_dtype;
  int64_t bins_down;
  int64_t bins_across;
  boxes::Sampling sampling;
};

// Bilinear sampling is separable: a bin is the sum, over its taps down and its taps across, of the
// product of their weights and that pixel.
struct Tap {
  int64_t pixel;
  float weight;
};

struct Bin {
  const Tap* begin;
  const Tap* end;
  bool leaves_image;  // torchvision then adds zero times the first pixel, which may be NaN
};

// The bins of a box, those down and then those across. They are valid until this thread's next
// call.
const Bin* bins_of(const Regions& regions, int64_t box);

struct Suppression {
  const float* boxes;    // [box][x1, y1, x2, y2]
  const int64_t* order;  // best first
  int64_t count;
  float threshold;
  float* workspace;  // of 5 * (count + kChannelPadding) floats
  int64_t* kept;
};

}  // namespace intel_ext::cpu
