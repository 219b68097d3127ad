// The TorchScript pass. Nothing outside this folder, and its binding, knows TorchScript.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include "intel_ext/api.h"

namespace intel_ext::jit {

// The switches of `optimize`.
struct Options {
  std::optional<at::ScalarType> dtype;
  bool epilogues = true;
  bool conv_bn_folding = true;
  bool weights_prepack = true;
  bool auto_kernel_selection = true;
  bool channels_last = true;
  bool winograd = true;
  bool aten_overrides = true;
};

// A module that shares `module`'s tensors, with every method fused. It need not be frozen.
INTEL_EXT_API torch::jit::Module fused_clone(const torch::jit::Module& module,
                                             const Options& options);

}  // namespace intel_ext::jit
