// The TorchScript pass, and what Python asks of script modules.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include "intel_ext/api.h"

namespace intel_ext::jit {

// The switches of `optimize`.
struct Options {
  std::optional<at::ScalarType> dtype;
  bool epilogues = true;
  bool conv_bn_folding = true;
  bool linear_bn_folding = true;
  bool weights_prepack = true;
  bool auto_kernel_selection = true;
  bool channels_last = true;
  bool winograd = true;
  bool aten_overrides = true;
};

// Fuses each of the graph's layers. Its first input is `self`, which need not be frozen.
void fuse_method(std::shared_ptr<torch::jit::Graph> graph, const torch::jit::Module& self,
                 const Options& options);

// Does to `graph` what the executor will do to its own copy.
void fuse_as_executor(const std::shared_ptr<torch::jit::Graph>& graph,
                      const torch::jit::Module* self);

// Gives `module` a class of its own, with every method fused, or its stock class again. It stays
// the same object, with the same attributes and children.
INTEL_EXT_API void fuse_module(const torch::jit::Module& module, const Options& options);
INTEL_EXT_API bool unfuse_module(const torch::jit::Module& module);  // whether it was fused
INTEL_EXT_API std::optional<Options> options_of(const torch::jit::Module& module);  // if it is

// A module with the same attributes whose methods run on stock ops, even where the executor fuses.
// None if its stock graphs hold our ops, as a trace of an optimized model does.
INTEL_EXT_API std::optional<torch::jit::Module> stock_twin(const torch::jit::Module& module);
inline constexpr const char* kStockMark = "_intel_ext_stock";  // a constant of that one's class

// A module of the same class with a deep copy of each attribute. `children` has copies, by name.
INTEL_EXT_API torch::jit::Module copy_module(
    const torch::jit::Module& module,
    const std::unordered_map<std::string, torch::jit::Module>& children,
    const std::function<at::Tensor(at::Tensor)>& copy_tensor);

}  // namespace intel_ext::jit
