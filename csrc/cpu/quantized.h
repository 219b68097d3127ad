// What the quantized kernels compute. docs/formats.md describes the weights' form, which is
// the same on every CPU and is read in place.
#pragma once

#include "cpu/stage.h"

namespace intel_ext::cpu {

// A weight is [panel][quad][output][4]: a lane of any vector holds four inputs of one output. With
// four bits, a byte holds an input of each of two quads.
inline constexpr int64_t kPanelOutputs = 16;
// Inputs are padded with zeros to a multiple of this, and a weight-only layer rounds this many with
// one scale.
inline constexpr int64_t kBlockInputs = 32;
// Up to here a sum of products of two bytes fits in 32 bits.
inline constexpr int64_t kMostIntegerInputs = 65536;

// Whether this CPU adds four products of bytes in one instruction, on 512 bits or else on 256.
__attribute__((visibility("default"))) bool has_vnni(bool wide);
// Whether, without that, AVX2 multiplies pairs of 16-bit integers faster than it does floats.
bool has_fast_short_products();

// The byte b stands for (b - zero) * scale. `zero` is a whole number from 0 to 255.
struct Grid {
  float scale;
  float zero;
};

// An element of over this many times its row's mean magnitude stays off that row's grid. With 16,
// about one in a thousand of a language model's does, and each costs as much as eight others.
inline constexpr int64_t kOutlierFactor = 16;

// A row's list of them ends with a negative `input`.
struct Outlier {
  int32_t input;
  float value;
};

// The room for one row's list.
constexpr int64_t most_outliers(int64_t inputs) { return inputs / kOutlierFactor + 2; }

// Floats to bytes.
struct Rounding {
  Rows input;
  int64_t rows;
  int64_t columns;
  const float* smoothing;  // a factor for each column, or null
  uint8_t* out;
  int64_t out_stride;
  // Or else each row gets the finest grid that holds all but its outliers, which become zeros.
  const Grid* grid;
  Grid* row_grids = nullptr;
  Outlier* outliers = nullptr;
};

struct IntegerWeight {
  const int8_t* levels;
  int64_t groups;
  int64_t outputs;  // in each group
  int64_t length;   // of a sum: taps times a group's inputs
};

// What `Kernels::survey` finds out about a weight. The sum of each output's levels follows it.
struct Survey {
  // Whether no input can take the sum of the products 0, 1, 4 and 5 of any eight, or of the other
  // four, out of 16 bits. Without VNNI such a weight is twice as fast.
  int32_t has_headroom;
};

// A convolution on bytes. A linear layer is one of a single tap and a single row.
struct IntegerConvolution {
  const uint8_t* input;  // channels are adjacent
  int64_t batch;
  int64_t batch_stride;
  Axis height;
  Axis width;
  IntegerWeight weight;
  const Survey* survey;
  const float* weight_scales;
  const Grid* grid;
  const Outlier* outliers;  // if given, there is a grid for each row
  // With these, the epilogue's `before` and `out` are bytes, whatever their dtype says.
  const Grid* before_grid;
  const Grid* out_grid;
  const float* sums = nullptr;  // [pixel][channel], if they have been made in floats
};

// A linear layer on float inputs, whose weight has a scale for each group of inputs.
struct WeightOnlyLinear {
  Rows input;
  int64_t rows;
  int64_t inputs;
  int64_t outputs;
  const uint8_t* levels;  // signed with eight bits
  int bits;
  const uint16_t* scales;  // [panel][group][output]
  Dtype scale_dtype;
  const uint8_t* zeros;  // alike, and only with four bits
  int64_t group_size;    // a multiple of kBlockInputs
  bool rounds_input;     // to twice `bits`, a block at a time
  // If given, the weight is a stack of matrices, and this has the one for each row.
  const int64_t* choices = nullptr;
  int64_t matrices = 1;
};
// Its layers round their input alike.
using WeightOnlyStage = StageOf<WeightOnlyLinear>;

}  // namespace intel_ext::cpu
