// The entry points of one build of the kernels.
#pragma once

#include "cpu/kernels.h"

namespace intel_ext::cpu {

// gradients.h
struct Moments;
struct TailGradient;
// random.h
struct Twister;
// recurrence.h
struct LstmStep;

struct Kernels {
  int lanes;  // floats in a vector
  bool native_bf16;
  // Whether several of the filter's groups are computed in one vector.
  bool (*is_depthwise)(const Filter&);
  int64_t (*packed_bytes)(const Filter&);
  void (*pack)(const Filter&, const PlainWeight&, void* packed, const Threads&);
  void (*convolution)(const Convolution&, const Epilogue&, const Threads&);
  void (*linear)(const Linear&, const Epilogue&, const Threads&);
  void (*product)(const Product&, const Epilogue&, const Threads&);
  // Returns whether every result is finite.
  bool (*attention)(const Attention&, const Threads&);
  void (*max_pool)(const Pooling&, const Threads&);
  // Over each whole image.
  void (*mean_pool)(const Pooling&, const Threads&);
  // Multiplies each image by its own factor for each channel.
  void (*gate)(const Pooling&, const Threads&);
  void (*layer_norm)(const LayerNorm&, const Threads&);
  // The epilogue alone, on sums that another library made. `sums` may be the epilogue's output.
  void (*epilogue)(const Rows& sums, int64_t rows, int64_t columns, const Epilogue&,
                   const Threads&);
  // Writes the norm's `scale`, and moves `shift`, which holds the layer's bias, through the norm.
  void (*fold_norm)(const Norm&, int64_t channels, float* scale, float* shift);
  void (*transpose)(const Transposition&, const Threads&);
  // Copies `count` elements, rounding each to `precision` on the way.
  void (*convert)(void* to, Dtype to_dtype, const void* from, Dtype from_dtype, int64_t count,
                  Dtype precision);
  void (*moments)(const Moments&, const Threads&);
  void (*tail_gradient)(const TailGradient&, const Threads&);
  // `pack`, for one group and one tap, of a weight that is [input, output].
  void (*pack_transposed)(const Filter&, const Rows&, void* packed, const Threads&);
  // Goes on with the generator where it stands, and moves it on.
  void (*bernoulli)(Twister&, double probability, const MutableRows& out, int64_t count);
  void (*lstm_step)(const LstmStep&, const Threads&);
};

}  // namespace intel_ext::cpu
