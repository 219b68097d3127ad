// The overrides themselves. Each has its stock op's arguments, after an emitter if programs use it
// too, and returns nothing to decline.
#pragma once

#include <ATen/autocast_mode.h>

#include "ops/host.h"
#include "ops/table.h"
#include "runtime/memory.h"

namespace intel_ext::overrides {

using ops::Emitter;
using ops::given;
using ops::OptionalTensor;
using Pair = std::tuple<at::Tensor, at::Tensor>;
using Triple = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

// Whether the kernels can read these elements where they lie.
inline bool is_readable(const at::Tensor& t, at::ScalarType dtype) {
  return t.defined() && t.is_cpu() && t.layout() == at::kStrided && !t.is_nested() &&
         t.scalar_type() == dtype && ops::has_kernels(dtype) && t.numel() > 0 && !t.is_neg() &&
         !t._is_zerotensor() && ops::is_within_storage(t);
}

// Torch warns of any kernel that replaces another.
struct Quiet final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
  c10::WarningUtils::WarningHandlerGuard guard{this};
};

// Whether autocast leaves this operand of a product as it is.
inline bool is_left_by_autocast(const at::Tensor& t) {
  return !at::autocast::is_autocast_enabled(at::kCPU) ||
         t.scalar_type() == at::autocast::get_autocast_dtype(at::kCPU);
}

OptionalTensor mm(Emitter& emit, const at::Tensor& left, const at::Tensor& right);
OptionalTensor bmm(Emitter& emit, const at::Tensor& left, const at::Tensor& right);
OptionalTensor addmm(Emitter& emit, const at::Tensor& addend, const at::Tensor& left,
                     const at::Tensor& right, const at::Scalar& beta, const at::Scalar& alpha);
OptionalTensor addmm_activation(Emitter& emit, const at::Tensor& addend, const at::Tensor& left,
                                const at::Tensor& right, const at::Scalar& beta,
                                const at::Scalar& alpha, bool gelu);

std::optional<Pair> attention(Emitter& emit, const at::Tensor& query, const at::Tensor& key,
                              const at::Tensor& value, double dropout, bool causal,
                              const OptionalTensor& mask, std::optional<double> scale);
std::optional<Pair> multi_head_attention(const at::Tensor& query, const at::Tensor& key,
                                         const at::Tensor& value, int64_t width, int64_t heads,
                                         const at::Tensor& in_weight, const at::Tensor& in_bias,
                                         const at::Tensor& out_weight, const at::Tensor& out_bias,
                                         const OptionalTensor& mask, bool need_weights,
                                         bool average_weights, std::optional<int64_t> mask_type);

OptionalTensor softmax(Emitter& emit, const at::Tensor& input, int64_t axis, bool widens);
std::optional<Triple> group_norm(const at::Tensor& input, const OptionalTensor& weight,
                                 const OptionalTensor& bias, c10::SymInt batch,
                                 c10::SymInt channels, c10::SymInt pixels, int64_t groups,
                                 double epsilon);
std::optional<Triple> layer_norm(const at::Tensor& input, c10::SymIntArrayRef shape,
                                 const OptionalTensor& weight, const OptionalTensor& bias,
                                 double epsilon);

std::optional<Triple> layer_norm_gradients(const at::Tensor& gradient, const at::Tensor& input,
                                           c10::SymIntArrayRef shape, const at::Tensor& mean,
                                           const at::Tensor& inverse_deviation,
                                           const OptionalTensor& weight, const OptionalTensor& bias,
                                           std::array<bool, 3> wanted);
std::optional<Triple> attention_gradients(const at::Tensor& gradient, const at::Tensor& query,
                                          const at::Tensor& key, const at::Tensor& value,
                                          const at::Tensor& out, const at::Tensor& log_sums,
                                          double dropout, bool causal, OptionalTensor mask,
                                          std::optional<double> scale);

std::optional<std::reference_wrapper<at::Tensor>> bernoulli(at::Tensor& out, double probability,
                                                            std::optional<at::Generator> generator);

OptionalTensor mean(Emitter& emit, const at::Tensor& input, at::OptionalIntArrayRef axes,
                    bool keep_axes, std::optional<at::ScalarType> dtype);
OptionalTensor sum(Emitter& emit, const at::Tensor& input, at::OptionalIntArrayRef axes,
                   bool keep_axes, std::optional<at::ScalarType> dtype);
OptionalTensor avg_pool2d(Emitter& emit, const at::Tensor& input, at::IntArrayRef kernel,
                          at::IntArrayRef stride, at::IntArrayRef padding, bool ceil_mode,
                          bool padding_counts, std::optional<int64_t> divisor);
OptionalTensor mul(Emitter& emit, const at::Tensor& first, const at::Tensor& second);
OptionalTensor max_pool2d(Emitter& emit, const at::Tensor& input, at::IntArrayRef kernel,
                          at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                          bool ceil_mode);

// These stand for ops that stock composes of others, above autograd, and make their own nodes.
OptionalTensor dropout(const at::Tensor& input, double probability, bool train);
OptionalTensor attention_with_dropout(const at::Tensor& query, const at::Tensor& key,
                                      const at::Tensor& value, const OptionalTensor& mask,
                                      double dropout, bool causal, std::optional<double> scale,
                                      bool shares_heads);
OptionalTensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                             const OptionalTensor& weight, int64_t reduction, c10::SymInt ignored,
                             double smoothing);
std::optional<Triple> lstm(const at::Tensor& input, at::TensorList states,
                           at::TensorList parameters, bool has_biases, int64_t layers,
                           double dropout, bool train, bool bidirectional, bool batch_first);
std::optional<Triple> packed_lstm(const at::Tensor& input, const at::Tensor& batch_sizes,
                                  at::TensorList states, at::TensorList parameters, bool has_biases,
                                  int64_t layers, double dropout, bool train, bool bidirectional);
std::optional<Pair> lstm_cell(const at::Tensor& input, at::TensorList states,
                              const at::Tensor& input_weight, const at::Tensor& hidden_weight,
                              const OptionalTensor& input_bias, const OptionalTensor& hidden_bias);
std::optional<Pair> gru(const at::Tensor& input, const at::Tensor& hidden,
                        at::TensorList parameters, bool has_biases, int64_t layers, double dropout,
                        bool train, bool bidirectional, bool batch_first);
std::optional<Pair> packed_gru(const at::Tensor& input, const at::Tensor& batch_sizes,
                               const at::Tensor& hidden, at::TensorList parameters, bool has_biases,
                               int64_t layers, double dropout, bool train, bool bidirectional);
OptionalTensor gru_cell(const at::Tensor& input, const at::Tensor& hidden,
                        const at::Tensor& input_weight, const at::Tensor& hidden_weight,
                        const OptionalTensor& input_bias, const OptionalTensor& hidden_bias);

}  // namespace intel_ext::overrides
