// The table of activations that an epilogue can name.
#pragma once

#include <array>

#include "cpu/kernels.h"
#include "ops/calls.h"

namespace intel_ext::ops {

using ActivationArgs = std::array<double, 2>;

struct Activation {
  std::string_view name;
  size_t arity;             // how many of `defaults` a caller may replace
  ActivationArgs defaults;  // the kernel's alpha and beta
  cpu::Activation kernel;
  // In stock ops. May overwrite `y`. `slope` is shaped to broadcast along the channels.
  at::Tensor (*twin)(at::Tensor& y, const ActivationArgs& args, const at::Tensor& slope);

  // Whether stock keeps its result, rather than its input, for the backward pass.
  bool saves_result() const { return name == "relu" || name == "sigmoid" || name == "tanh"; }

  // Alpha and beta for a kernel of the gradient, where a clamp passes what is strictly inside them.
  std::pair<float, float> for_gradient(const ActivationArgs& args) const;

  ActivationArgs with(at::ArrayRef<double> given) const {
    ActivationArgs args = defaults;
    std::copy(given.begin(), given.end(), args.begin());
    return args;
  }
};

INTEL_EXT_API at::ArrayRef<Activation> activations();

// Throws, in the name of `op`, if there is none.
const Activation& find_activation(const char* op, std::string_view name);

}  // namespace intel_ext::ops
