// intel_ext::quantized_layer: a convolution or linear layer on a quantized weight, and its tail.
#pragma once

#include "ops/checks.h"
#include "ops/emitter.h"
#include "ops/route.h"

namespace intel_ext::ops {

inline constexpr const char* kQuantizedLayer = "intel_ext::quantized_layer";
// Its name as a node of a program from Python, where it is known to be no convolution, starts so
// and ends with its `rounding`.
inline constexpr std::string_view kQuantizedLinear = "intel_ext::quantized_layer.linear.";
// Where such a node has `before` and `after`.
inline constexpr std::array<size_t, 2> kQuantizedResiduals = {7, 9};

#define INTEL_EXT_WEIGHT_SCHEMA \
  "Tensor weight, Tensor weight_scale, Tensor? weight_zero, int[] shape, int group_size, "

// In the form that docs/formats.md describes.
struct QuantizedWeight {
  at::Tensor levels;
  at::Tensor scale;
  OptionalTensor zero;
  at::IntArrayRef shape;   // of the float weight
  int64_t group_size = 0;  // of inputs that share a scale, or 0 for one scale for each output
  int64_t groups = 1;      // of a convolution, or the matrices of a stack

  int64_t length() const { return c10::multiply_integers(shape.slice(1)); }
};

struct QuantizedLayer {
  at::Tensor input;
  QuantizedWeight weight;
  OptionalTensor bias;
  // How the input is rounded to bytes: "static", on `input_grid`; "dynamic", by rows; "blocks", by
  // blocks of a row; or "none".
  std::string_view rounding;
  // A grid is (scale, zero). With one, `before` and the result are bytes, and the input may be.
  OptionalTensor input_grid;
  OptionalTensor smoothing;
  OptionalTensor before_grid;
  OptionalTensor out_grid;
  Geometry geometry;
  Epilogue epilogue;
  std::optional<at::ScalarType> out_dtype;

  bool is_linear() const { return weight.shape.size() == 2; }
  at::ScalarType float_dtype() const {
    return out_dtype.value_or(input.is_floating_point() ? input.scalar_type() : at::kFloat);
  }
};

// Through the dispatcher.
INTEL_EXT_API at::Tensor quantized_layer(const QuantizedLayer& layer);

// Has a weight's shape and dtype, for the float layers' checks, and one element.
INTEL_EXT_API at::Tensor stand_in_weight(at::IntArrayRef shape, at::ScalarType dtype);

// These throw unless the quantized parts fit one another.
void check_weight(const char* op, const QuantizedWeight& weight);
void check_quantization(const QuantizedLayer& layer);

// The float32 weight, or only these `rows` of a matrix.
at::Tensor dequantize(const QuantizedWeight& weight, const OptionalTensor& rows = {});
// The same by a kernel, for a matrix of plain CPU tensors.
OptionalTensor dequantize_cpu(Emitter& emit, const QuantizedWeight& weight,
                              const OptionalTensor& rows);
// [output][tap][input], as stored: not yet scaled.
at::Tensor plain_levels(const QuantizedWeight& weight);

at::Tensor quantized_twin(const QuantizedLayer& layer);
INTEL_EXT_API at::Tensor quantized_cpu(const QuantizedLayer& layer, Emitter& emit);
// Gradients pass through the rounding as if there were none, and the result is never bytes.
at::Tensor quantized_with_gradient(const QuantizedLayer& layer);
at::Tensor off_grid(const at::Tensor& levels, const at::Tensor& grid);

// intel_ext::quantized_experts: each row of `layer.input` times the matrix that `choices` has for
// it. The weight's `groups` are its matrices, one below the other.
struct QuantizedExperts {
  QuantizedLayer layer;
  at::Tensor choices;

  int64_t outputs() const { return layer.weight.shape[0] / layer.weight.groups; }
};
inline constexpr const char* kQuantizedExperts = "intel_ext::quantized_experts";

void check_experts(const QuantizedExperts& experts);
// Nothing for operands that the kernel does not take.
OptionalTensor experts_cpu(const QuantizedExperts& experts, Emitter& emit);

}  // namespace intel_ext::ops
