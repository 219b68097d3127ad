// The entry points of one build of the kernels.
#pragma once

#include "cpu/stage.h"

namespace intel_ext::cpu {

// attention.h
struct Attention;
struct AttentionGradient;
// gradients.h
struct InputGradient;
struct NormGradient;
struct Moments;
struct TailGradient;
struct WeightGradient;
// detection.h
struct Regions;
struct Suppression;
// embedding.h
struct Bags;
struct Interaction;
// language.h
struct RmsNorm;
struct Rotary;
// normalization.h
struct Addends;
struct GroupNorm;
struct Softmax;
// quantized.h
struct IntegerConvolution;
struct IntegerWeight;
struct Rounding;
struct Survey;
struct WeightOnlyLinear;
// random.h
struct Dropout;
struct Twister;
// recurrence.h
struct RecurrentCell;
struct RecurrentStep;
struct RecurrentStepBack;
// updates.h
struct LayerwiseUpdate;

struct Kernels {
  int lanes;  // floats in a vector
  bool native_bf16;
  // Whether several of the filter's groups are computed in one vector.
  bool (*is_depthwise)(const Filter&);
  int64_t (*packed_bytes)(const Filter&);
  void (*pack)(const Filter&, const PlainWeight&, void* packed, const Threads&);
  // Both return what ran, which is in floats if integers would have lost. A convolution that has no
  // `packed` weights for that gives up.
  Method (*convolution)(const Convolution&, const Epilogue&, const Threads&);
  Method (*linear)(const Linear&, const Epilogue&, const Threads&);
  void (*product)(const Product&, const Epilogue&, const Threads&);
  // Returns whether every result is finite.
  bool (*attention)(const Attention&, const Threads&);
  void (*max_pool)(const Pooling&, const Threads&);
  // Over each whole image. A `divisor` stands for the number of pixels.
  void (*mean_pool)(const Pooling&, const Threads&);
  // Multiplies each image by its own factor for each channel.
  void (*gate)(const Pooling&, const Threads&);
  void (*layer_norm)(const LayerNorm&, const Addends&, const Threads&);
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
  void (*bernoulli)(Twister&, double probability, uint8_t* bits, int64_t count);
  int64_t (*multinomial)(Twister&, const float* probabilities, int64_t count);  // likewise
  void (*dropout)(const Dropout&, const Threads&);
  void (*roi_align)(const Regions&, const Threads&);
  // Writes `image` from `pooled`, which holds a gradient.
  void (*roi_align_backward)(const Regions&, const Threads&);
  // Returns how many boxes are kept.
  int64_t (*nms)(const Suppression&, const Threads&);
  // Both take several tables at once.
  void (*sum_bags)(const Bags*, int64_t tables, const Threads&);
  // Adds `factor` times each bag's row of `pooled` to the table's rows in that bag.
  void (*spread_bags)(const Bags*, int64_t tables, float factor, const Threads&);
  void (*interaction)(const Interaction&, const Threads&);
  void (*average_pool)(const Pooling&, const Threads&);
  void (*softmax)(const Softmax&, const Threads&);
  void (*group_norm)(const GroupNorm&, const Threads&);
  // Returns false if a value that is not finite had to be put on a given grid.
  bool (*round_to_bytes)(const Rounding&, const Threads&);
  void (*survey)(const IntegerWeight&, Survey*);
  void (*integer_convolution)(const IntegerConvolution&, const Epilogue&, const Threads&);
  void (*max_pool_bytes)(const Pooling&, const Threads&);
  void (*weight_only_linear)(const StageOf<WeightOnlyLinear>&, const Threads&);
  void (*rms_norm)(const RmsNorm&, const Addends&, const Threads&);
  void (*rotary)(const Rotary&, const Threads&);
  // How many times as fast as floats 16-bit integers are multiplied. 0 if they cannot be.
  double (*integer_rate)();
  // An integer method if one is the fastest, and otherwise `direct`.
  Method (*choose_for_convolution)(const Convolution&, Scaling);
  Method (*choose_for_linear)(const Linear&, Scaling);
  Method (*choose_for_product)(const Product&, Scaling);
  Method (*choose_for_attention)(const Attention&, Scaling);
  int64_t (*scaled_bytes)(const Filter&, Method);
  // Returns false for weights that integers do not suit.
  bool (*scale_weights)(const Filter&, Method, const void* packed, void* scaled, const Threads&);
  // By Winograd's algorithm. There are no pieces where that does not win, and it returns false
  // where it would lose precision.
  int64_t (*weight_gradient_pieces)(const Convolution&, const Threads&);
  bool (*weight_gradient)(const WeightGradient&, const Threads&);
  void (*linear_stage)(const Stage&, const Threads&);
  // Of the state's weight as either pass packs it. The backward pass takes it in floats.
  int64_t (*recurrent_floats)(const RecurrentCell&, bool back);
  void (*pack_recurrent)(const RecurrentCell&, const Rows&, float* packed, const Threads&);
  void (*pack_recurrent_back)(const RecurrentCell&, const Rows&, float* packed, const Threads&);
  void (*recurrent_step)(const RecurrentStep&, const Threads&);
  void (*recurrent_step_back)(const RecurrentStepBack&, const Threads&);
  // Returns whether every result is finite.
  bool (*attention_gradient)(const AttentionGradient&, const Threads&);
  void (*norm_gradient)(const NormGradient&, const Threads&);
  // There are no pieces for groups that it does not take.
  int64_t (*grouped_gradient_pieces)(const Convolution&, const Threads&);
  void (*grouped_weight_gradient)(const WeightGradient&, const Threads&);
  void (*depthwise_input_gradient)(const InputGradient&, const Threads&);
  void (*layerwise_update)(const LayerwiseUpdate&, const Threads&);
  // How many times as fast as the direct kernel Winograd's algorithm is, in floats.
  double (*winograd_gain)(const Convolution&);
};

}  // namespace intel_ext::cpu
