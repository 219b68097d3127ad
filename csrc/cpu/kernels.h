// What the CPU kernels compute, described without torch types.
//
// Every file in kernels/ is compiled once per instruction set and fills the table in table.h.
// Kernels trust their arguments: csrc/ops checks them. Sizes and strides count elements.
#pragma once

#include <cstdint>

namespace intel_ext::cpu {

enum class Dtype : uint8_t { f32, bf16, f16 };

enum class Activation : uint8_t {
  none,
  clamp,       // to [alpha, beta]
  leaky_relu,  // with slope alpha
  prelu,       // with a slope per channel
  elu,         // alpha * expm1(x) below zero, beta * x above
  gelu,
  gelu_tanh,
  silu,
  sigmoid,
  hardsigmoid,
  hardswish,
  mish,
  tanh,
  softplus,  // with sharpness alpha, linear above beta
  softsign,
};

// Rows of adjacent elements.
struct Rows {
  const void* data = nullptr;
  Dtype dtype = Dtype::f32;
  int64_t stride = 0;
};

struct MutableRows {
  void* data = nullptr;
  Dtype dtype = Dtype::f32;
  int64_t stride = 0;
};

// Floats past the last channel that a kernel may read from a per-channel array: one widest vector.
inline constexpr int64_t kChannelPadding = 16;

// out = activation(scale * sum + shift + before), then plus or times `after`.
// A row is a pixel or a token, and a column is an output channel.
struct Epilogue {
  const float* scale = nullptr;
  const float* shift = nullptr;
  const float* slope = nullptr;
  Rows before;  // absent when its data is null, as is `after`
  Rows after;
  bool multiply_after = false;
  Activation activation = Activation::none;
  float alpha = 0;
  float beta = 0;
  MutableRows out;
};

// The host's thread pool. `run` calls `work(context, i)` once for each i below `workers`.
struct Threads {
  int count;
  void (*run)(int workers, void (*work)(void* context, int worker), void* context);
};

// One spatial axis of a convolution. Positions outside the input read as zero.
struct Axis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t padding = 0;  // ahead of the first position
  int64_t dilation = 1;
  int64_t input_stride = 0;
};

// The shape of a convolution's weight and the precision that its operands are rounded to.
struct Filter {
  int64_t groups;
  int64_t inputs;   // channels in each group
  int64_t outputs;  // channels in each group
  int64_t taps;     // kernel positions
  Dtype compute;
  // The depthwise and narrow kernels cannot take it: it has a depth or a placement, it is a phase
  // that reads no input, or its stride or dilation along the width is above kFarApart.
  bool needs_panels = false;
};

// The narrow kernel copies every column between its taps, which is too many beyond this.
inline constexpr int64_t kFarApart = 512;

// How a layer's sums are made.
enum class Method : uint8_t {
  direct,          // from floats, or from pairs of bf16 where those are native
  winograd,        // from floats
  int16,           // from scaled 16-bit integers
  int16_winograd,  // likewise
  none,            // they were not: the kernel has given up
};

// What `Kernels::choose_for_linear` and its like may assume.
enum class Scaling : uint8_t {
  each_call,  // the weights are scaled for this call alone
  kept,
  forced,  // for tests: integers wherever they can run
};

// A dense weight in [output, input, tap] order, or in [output, tap, input] when channels-last.
struct PlainWeight {
  const void* data;
  Dtype dtype;
  bool channels_last;
};

// How many pixels apart a convolution's results lie, where they are one phase of a larger result.
// The epilogue's rows start at the first.
struct Placement {
  int64_t column = 0;  // 0 if they lie side by side
  int64_t row = 0;
  int64_t slice = 0;
  int64_t volume = 0;
};

struct Convolution {
  const void* input;  // channels are adjacent
  Dtype input_dtype;
  int64_t batch;  // of the result's images: of volumes, times `depth.output`
  int64_t batch_stride;
  Axis height;
  Axis width;
  Filter filter;
  const void* packed;     // from `Kernels::pack`
  bool winograd = false;  // may be used
  // For the two integer methods, from `Kernels::scale_weights`. `int16` needs no `packed`.
  const void* scaled = nullptr;
  Method method = Method::direct;
  // [batch, channel]: factors for the input of a dense pointwise layer in fp32.
  const float* gate = nullptr;
  Axis depth = {};
  Placement placement = {};
};

// Up to this many outputs of a linear layer are computed as dot products.
inline constexpr int64_t kFewOutputs = 4;

// input [rows, inputs] times the transpose of weight [outputs, inputs], which is read in place.
struct Linear {
  Rows input;
  Rows weight;
  int64_t rows;
  int64_t inputs;
  int64_t outputs;
  Dtype compute;
  Method method = Method::direct;  // or `int16`
};

// One of a product's operands: a batch of matrices, with adjacent rows or adjacent columns.
struct Matrices {
  const void* data;
  int64_t batch_stride;
  int64_t row_stride;
  int64_t column_stride;
};

// left [batch, rows, inner] times right [batch, inner, columns]. The epilogue sees batch * rows
// rows.
struct Product {
  Matrices left;
  Matrices right;
  Dtype dtype;
  int64_t batch;
  int64_t rows;
  int64_t inner;
  int64_t columns;
  // For a batch that is one long sum cut into pieces: by how much the last is shorter.
  int64_t shortfall = 0;
  // If given, it stands for `right`: a row for each of its output pixels, through the whole batch,
  // which holds that pixel's window as [tap][channel]. It has one group and no gaps in its input.
  const Convolution* windows = nullptr;
  Method method = Method::direct;  // integers serve where they lose less than a rounding to bf16
};

// A tensor of [batch, head, token, feature].
struct Heads {
  const void* data = nullptr;
  Dtype dtype = Dtype::f32;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t token_stride = 0;  // features are adjacent
};

// Dense channels-last images. Positions outside the input are left out.
struct Pooling {
  const void* input;
  void* out;
  Dtype dtype;
  int64_t batch;
  int64_t channels;
  Axis height;
  Axis width;
  const void* factors = nullptr;  // for `gate`: [batch, channel]
  // Of a sum. If it is 0, that is the window's size, with its padding if that `counts`.
  int64_t divisor = 0;
  bool padding_counts = false;
};

// Dense rows. `weight` and `bias` may be null.
struct LayerNorm {
  const void* input;
  void* out;
  Dtype dtype;
  const void* weight;
  const void* bias;
  void* mean;
  void* inverse_deviation;
  Dtype parameter_dtype;  // of the last four
  int64_t rows;
  int64_t columns;
  float epsilon;
};

// Eval BatchNorm in fp32. `weight` and `bias` may be null.
struct Norm {
  const float* mean;
  const float* variance;
  const float* weight;
  const float* bias;
  float epsilon;
};

// `batch` matrices of [rows, columns], each dense, to be written as [columns, rows].
struct Transposition {
  const void* from;
  void* to;
  Dtype dtype;
  int64_t batch;
  int64_t rows;
  int64_t columns;
};

}  // namespace intel_ext::cpu
