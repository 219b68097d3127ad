// The C++ interface of libintel-ext-pt-cpu.so. docs/ops.md describes the arguments.
//
// A program that only runs TorchScript archives needs none of this: linking the library is enough.
#pragma once

#include <ATen/core/Tensor.h>

#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#define INTEL_EXT_API __attribute__((visibility("default")))

namespace torch::jit {
struct Module;
}

namespace intel_ext {

// activation(norm(y) + before), then plus or times `after`. An undefined tensor is absent.
struct Epilogue {
  at::Tensor norm_mean = {};
  at::Tensor norm_var = {};
  at::Tensor norm_weight = {};
  at::Tensor norm_bias = {};
  double norm_eps = 1e-5;
  at::Tensor before = {};
  std::string activation = "none";
  std::vector<double> activation_args = {};
  at::Tensor slope = {};
  at::Tensor after = {};
  std::string after_op = "add";
};

struct Geometry {
  std::vector<int64_t> stride = {1};
  std::vector<int64_t> padding = {0};
  std::vector<int64_t> dilation = {1};
  bool transposed = false;
  std::vector<int64_t> output_padding = {0};
  int64_t groups = 1;
  bool channels_last = false;
};

INTEL_EXT_API at::Tensor linear(const at::Tensor& input, const at::Tensor& weight,
                                const at::Tensor& bias = {}, const Epilogue& epilogue = {},
                                std::optional<at::ScalarType> dtype = {});

INTEL_EXT_API at::Tensor convolution(const at::Tensor& input, const at::Tensor& weight,
                                     const at::Tensor& bias = {}, const Geometry& geometry = {},
                                     const Epilogue& epilogue = {},
                                     std::optional<at::ScalarType> dtype = {});

// As in torchvision. `rois` are rows of (image, x1, y1, x2, y2).
INTEL_EXT_API at::Tensor roi_align(const at::Tensor& input, const at::Tensor& rois,
                                   double spatial_scale, int64_t pooled_height,
                                   int64_t pooled_width, int64_t sampling_ratio = -1,
                                   bool aligned = false);

INTEL_EXT_API at::Tensor nms(const at::Tensor& boxes, const at::Tensor& scores,
                             double iou_threshold);

// `nms`, where only boxes with the same value in `classes` suppress one another.
INTEL_EXT_API at::Tensor batched_nms(const at::Tensor& boxes, const at::Tensor& scores,
                                     const at::Tensor& classes, double iou_threshold);

// Fuses every method of `module`, frozen or not, in place and whatever `set_jit_fusion` says.
// Convolutions and linear layers then compute in `dtype`, if it is at::kBFloat16 or at::kHalf;
// weights, inputs and results keep theirs. No other thread may be using the module.
INTEL_EXT_API void optimize(torch::jit::Module& module, std::optional<at::ScalarType> dtype = {});

// What runs where. A name is the layer's path in the module, if the archive has kept it.
struct Report {
  struct Fused {
    std::string name;
    std::vector<std::string> steps;  // such as {"convolution", "batch_norm", "add", "relu"}
    std::optional<at::ScalarType> dtype;
  };
  struct Left {
    std::string name;
    std::string op;  // such as "aten::relu"
    std::string reason;
  };
  std::vector<Fused> fused;
  std::vector<Left> left;  // the layers, norms and activations that run on stock ops
};

// Of a method as it will run once it is warm, whether `optimize` fused it or the executor will.
// The module is neither called nor changed.
INTEL_EXT_API Report explain(const torch::jit::Module& module,
                             const std::string& method = "forward");

INTEL_EXT_API std::ostream& operator<<(std::ostream& out, const Report& report);

// Whether TorchScript graphs that are optimized from now on are fused. In a C++ program they are,
// unless INTEL_EXT_JIT_FUSION is 0.
INTEL_EXT_API void set_jit_fusion(bool enabled);

}  // namespace intel_ext
