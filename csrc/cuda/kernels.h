// What the GPU kernels compute, described without torch or CUDA types. Tensors are dense. Kernels
// trust their arguments, except that they skip a box whose image does not exist.
#pragma once

#include <string>
#include <variant>

#include "cpu/kernels.h"
#include "shared/boxes.h"

namespace intel_ext::cuda {

using cpu::Activation;
using cpu::Dtype;

// Absent when its data is null.
struct Values {
  void* data = nullptr;
  Dtype dtype = Dtype::f32;
};

// Adjacent elements that a thread moves at once, where columns and addresses allow it.
inline constexpr int kPack = 4;
inline constexpr int kWarp = 32;

// As `cpu::Epilogue`, on [rows, columns]. A thread keeps its columns, and takes every `sweep`th
// row.
struct Epilogue {
  int64_t rows;
  int64_t columns;
  int64_t sweep;
  bool packed;
  Values sums, before, after, out;
  Values bias, mean, variance, norm_weight, norm_bias, slope;  // for each column
  float epsilon;
  bool shares_slope;
  bool multiply_after;
  Activation activation;
  float alpha;
  float beta;
};

// Writes the gradient of `forward.sums` to `forward.out`. `forward` has no `before`, `mean` or
// `bias`, and has `after` only if it multiplies. A clamp passes what is strictly inside its bounds.
struct EpilogueGradient {
  Epilogue forward;
  bool from_result;  // `forward.sums` holds the activation's result
  Values gradient, after_gradient;
  float* totals;  // [sweep][the gradients of norm_bias, norm_weight and slope][column]; may be null
};

// sum = input + residual; out = LayerNorm or RMSNorm of its rows.
struct AddNorm {
  int64_t rows;
  int64_t columns;
  bool packed;
  Values input, residual, weight, bias, sum, out;
  float epsilon;
  bool rms;
};

// In the backward pass, `image` is fp32 and starts as zeros.
struct RoiAlign {
  bool backward;
  Values image;
  int64_t batch, channels, height, width;
  int64_t strides[4];
  const float* boxes;  // [box][image, x1, y1, x2, y2]
  int64_t count;
  Values pooled;  // [box][channel][bin down][bin across]
  int64_t bins_down, bins_across;
  boxes::Sampling sampling;
};

// Bit j of row i: whether box i suppresses the later box j. Rows have whole words.
struct Overlaps {
  const float* boxes;  // best first
  int64_t count;
  float threshold;
  uint64_t* bits;
};

// Sets the bit of each box that a kept one suppresses.
struct Suppression {
  const uint64_t* overlaps;
  int64_t count;
  uint64_t* dropped;  // starts as zeros
};

using Work = std::variant<Epilogue, EpilogueGradient, AddNorm, RoiAlign, Overlaps, Suppression>;

struct Library {
  // Queues the work on the device's current stream, and does not wait for it.
  void (*launch)(const Work& work, int device);
  // Why this GPU, or its driver, cannot run the kernels; empty if it can.
  std::string (*obstacle)(int device);
};

// In simulation.cpp: a machine whose GPU 0 runs the kernels. GPU 1 is too old, and GPU 2 leaves out
// a thread of each.
extern const Library kSimulation;

// In launch.cu, for the current device. Each returns null, or CUDA's words for what is wrong.
const char* launch_on(void* stream, const Work& work);
const char* find_kernels();

}  // namespace intel_ext::cuda
