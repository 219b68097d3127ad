// This target's entry points.

#include "cpu/table.h"

#include "cpu/attention.h"
#include "cpu/kernels/isa/copy.h"
#include "cpu/kernels/matmul/epilogue.h"
#include "cpu/kernels/matmul/scaled_weights.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

// These are called from nowhere else.
Method convolution(const Convolution&, const Epilogue&, const Threads&);
Method linear(const Linear&, const Epilogue&, const Threads&);
void linear_stage(const Stage&, const Threads&);
void product(const Product&, const Epilogue&, const Threads&);
bool attention(const Attention&, const Threads&);
void max_pool(const Pooling&, const Threads&);
void mean_pool(const Pooling&, const Threads&);
void gate(const Pooling&, const Threads&);
void layer_norm(const LayerNorm&, const Addends&, const Threads&);
Method choose_for_convolution(const Convolution&, Scaling);
double winograd_gain(const Convolution&);
Method choose_for_linear(const Linear&, Scaling);
Method choose_for_product(const Product&, Scaling);
Method choose_for_attention(const Attention&, Scaling);
int64_t weight_gradient_pieces(const Convolution&, const Threads&);
bool weight_gradient(const WeightGradient&, const Threads&);
void moments(const Moments&, const Threads&);
void tail_gradient(const TailGradient&, const Threads&);
void bernoulli(Twister&, double, uint8_t*, int64_t);
int64_t multinomial(Twister&, const float*, int64_t);
void dropout(const Dropout&, const Threads&);
int64_t recurrent_floats(const RecurrentCell&, bool);
void pack_recurrent(const RecurrentCell&, const Rows&, float*, const Threads&);
void pack_recurrent_back(const RecurrentCell&, const Rows&, float*, const Threads&);
void recurrent_step(const RecurrentStep&, const Threads&);
void recurrent_step_back(const RecurrentStepBack&, const Threads&);
bool attention_gradient(const AttentionGradient&, const Threads&);
void norm_gradient(const NormGradient&, const Threads&);
int64_t grouped_gradient_pieces(const Convolution&, const Threads&);
void grouped_weight_gradient(const WeightGradient&, const Threads&);
void depthwise_input_gradient(const InputGradient&, const Threads&);
void layerwise_update(const LayerwiseUpdate&, const Threads&);
void roi_align(const Regions&, const Threads&);
void roi_align_backward(const Regions&, const Threads&);
int64_t nms(const Suppression&, const Threads&);
void sum_bags(const Bags*, int64_t, const Threads&);
void spread_bags(const Bags*, int64_t, float, const Threads&);
void interaction(const Interaction&, const Threads&);
void average_pool(const Pooling&, const Threads&);
void softmax(const Softmax&, const Threads&);
void group_norm(const GroupNorm&, const Threads&);
bool round_to_bytes(const Rounding&, const Threads&);
void survey(const IntegerWeight&, Survey*);
void integer_convolution(const IntegerConvolution&, const Epilogue&, const Threads&);
void max_pool_bytes(const Pooling&, const Threads&);
void weight_only_linear(const StageOf<WeightOnlyLinear>&, const Threads&);
void rms_norm(const RmsNorm&, const Addends&, const Threads&);
void rotary(const Rotary&, const Threads&);
bool few_query_attention(const Attention&, const Threads&);

namespace {

// With queries in the lanes, fewer than a vector's would leave most of them empty.
bool any_attention(const Attention& a, const Threads& threads) {
  return (a.queries < kLanes && !a.segments && !a.peaks ? few_query_attention : attention)(a,
                                                                                           threads);
}

}  // namespace

extern const Kernels kKernels = {
    .lanes = kLanes,
    .native_bf16 = kNativeBf16,
    .is_depthwise = is_depthwise,
    .packed_bytes = packed_bytes,
    .pack = pack,
    .convolution = convolution,
    .linear = linear,
    .product = product,
    .attention = any_attention,
    .max_pool = max_pool,
    .mean_pool = mean_pool,
    .gate = gate,
    .layer_norm = layer_norm,
    .epilogue = epilogue,
    .fold_norm = fold_norm,
    .transpose = transpose,
    .convert = convert,
    .moments = moments,
    .tail_gradient = tail_gradient,
    .pack_transposed = pack_transposed,
    .bernoulli = bernoulli,
    .multinomial = multinomial,
    .dropout = dropout,
    .roi_align = roi_align,
    .roi_align_backward = roi_align_backward,
    .nms = nms,
    .sum_bags = sum_bags,
    .spread_bags = spread_bags,
    .interaction = interaction,
    .average_pool = average_pool,
    .softmax = softmax,
    .group_norm = group_norm,
    .round_to_bytes = round_to_bytes,
    .survey = survey,
    .integer_convolution = integer_convolution,
    .max_pool_bytes = max_pool_bytes,
    .weight_only_linear = weight_only_linear,
    .rms_norm = rms_norm,
    .rotary = rotary,
    .integer_rate = integer_rate,
    .choose_for_convolution = choose_for_convolution,
    .choose_for_linear = choose_for_linear,
    .choose_for_product = choose_for_product,
    .choose_for_attention = choose_for_attention,
    .scaled_bytes = scaled_bytes,
    .scale_weights = scale_weights,
    .weight_gradient_pieces = weight_gradient_pieces,
    .weight_gradient = weight_gradient,
    .linear_stage = linear_stage,
    .recurrent_floats = recurrent_floats,
    .pack_recurrent = pack_recurrent,
    .pack_recurrent_back = pack_recurrent_back,
    .recurrent_step = recurrent_step,
    .recurrent_step_back = recurrent_step_back,
    .attention_gradient = attention_gradient,
    .norm_gradient = norm_gradient,
    .grouped_gradient_pieces = grouped_gradient_pieces,
    .grouped_weight_gradient = grouped_weight_gradient,
    .depthwise_input_gradient = depthwise_input_gradient,
    .layerwise_update = layerwise_update,
    .winograd_gain = winograd_gain,
};

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
