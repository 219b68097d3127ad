// The arguments of intel_ext::convolution and intel_ext::linear, in the order of their schemas.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "intel_ext/api.h"

namespace intel_ext::ops {

using OptionalTensor = std::optional<at::Tensor>;

// The dispatcher passes None as nullopt or as an undefined tensor.
inline bool given(const OptionalTensor& tensor) { return tensor && tensor->defined(); }

struct Operands {
  at::Tensor input;
  at::Tensor weight;
  OptionalTensor bias;
};

// Each list has one value, or one for each spatial axis. `padding` may instead have two for each:
// every leading amount, then every trailing one.
struct Geometry {
  at::IntArrayRef stride;
  at::IntArrayRef padding;
  at::IntArrayRef dilation;
  bool transposed = false;
  at::IntArrayRef output_padding;
  int64_t groups = 1;
  bool channels_last = false;  // for the result; otherwise it has the layout that stock gives
};

// activation(norm(y) + before), then plus or times `after`.
struct Epilogue {
  OptionalTensor norm_mean;
  OptionalTensor norm_var;
  OptionalTensor norm_weight;
  OptionalTensor norm_bias;
  double norm_eps = 1e-5;
  OptionalTensor before;
  std::string_view activation = "none";
  at::ArrayRef<double> activation_args;
  OptionalTensor slope;
  OptionalTensor after;
  std::string_view after_op = "add";
};

#define INTEL_EXT_EPILOGUE_SCHEMA                                             \
  "Tensor? norm_mean=None, Tensor? norm_var=None, Tensor? norm_weight=None, " \
  "Tensor? norm_bias=None, float norm_eps=1e-05, Tensor? before=None, "       \
  "str activation=\"none\", float[] activation_args=[], Tensor? slope=None, " \
  "Tensor? after=None, str after_op=\"add\", "

struct Policy {
  std::optional<at::ScalarType> dtype;  // that input and weight are rounded to
  std::optional<at::ScalarType> out_dtype;
  bool prepack = true;
  bool auto_kernel = true;
  bool winograd = true;
};

struct Layer {
  Operands operands;
  Epilogue epilogue;
  Policy policy;

  at::ScalarType compute_dtype() const {
    return policy.dtype ? *policy.dtype : operands.weight.scalar_type();
  }

  at::ScalarType result_dtype() const {
    if (policy.out_dtype) return *policy.out_dtype;
    at::ScalarType dtype = compute_dtype();
    for (const OptionalTensor* residual : {&epilogue.before, &epilogue.after}) {
      // As in stock, a tensor of no dimensions counts as a plain number.
      if (given(*residual) && (*residual)->dim() > 0) {
        dtype = c10::promoteTypes(dtype, (*residual)->scalar_type());
      }
    }
    return dtype;
  }

  // Calls `visit(name, tensor)` for each tensor that was given.
  template <class Visit>
  void for_each_tensor(const Visit& visit) const {
    const auto optional = [&](const char* name, const OptionalTensor& tensor) {
      if (given(tensor)) visit(name, *tensor);
    };
    visit("input", operands.input);
    visit("weight", operands.weight);
    optional("bias", operands.bias);
    optional("norm_mean", epilogue.norm_mean);
    optional("norm_var", epilogue.norm_var);
    optional("norm_weight", epilogue.norm_weight);
    optional("norm_bias", epilogue.norm_bias);
    optional("before", epilogue.before);
    optional("slope", epilogue.slope);
    optional("after", epilogue.after);
  }
};

// Whether autograd, in either direction, must see this call.
INTEL_EXT_API bool needs_gradient(const Layer& layer);

// The dtype that autocast would now compute this layer in, if any.
INTEL_EXT_API std::optional<at::ScalarType> autocast_dtype(const Operands& operands);

// The ops, through the dispatcher.
INTEL_EXT_API at::Tensor linear(const Layer& layer);
INTEL_EXT_API at::Tensor convolution(const Layer& layer, const Geometry& geometry);

}  // namespace intel_ext::ops
