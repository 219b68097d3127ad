// Argument checks, and the shape and layout of each op's result. They hold for symbolic sizes too.
#pragma once

#include <ATen/DimVector.h>

#include "ops/calls.h"

namespace intel_ext::ops {

inline constexpr const char* kLinear = "intel_ext::linear";
inline constexpr const char* kConvolution = "intel_ext::convolution";
inline constexpr const char* kBatchNorm = "intel_ext::batch_norm";

// A convolution's geometry with one value for each spatial axis.
struct ConvolutionShape {
  int64_t axes;
  bool batched;
  at::DimVector stride;
  at::DimVector leading;  // padding
  at::DimVector trailing;
  at::DimVector dilation;
  at::DimVector output_padding;
  at::SymDimVector result;

  int64_t channel_axis() const { return batched ? 1 : 0; }
};

// Each throws unless input and weight fit one another.
INTEL_EXT_API at::SymDimVector linear_shape(const Operands& operands);
INTEL_EXT_API ConvolutionShape convolution_shape(const Operands& operands,
                                                 const Geometry& geometry);

// Throws unless everything else fits a result of this shape.
void check_layer(const char* op, const Layer& layer, at::SymIntArrayRef result,
                 int64_t channel_axis);

void check_epilogue(const char* op, const Epilogue& epilogue, at::SymIntArrayRef result,
                    const c10::SymInt& channels);

INTEL_EXT_API bool broadcasts_to(at::SymIntArrayRef sizes, at::SymIntArrayRef result);

// Whether the residuals leave the result's shape as it is, and the kernels can read them.
bool residuals_fit(const Epilogue& epilogue, at::SymIntArrayRef result);

// Whether torch takes this tensor for channels-last when it picks a result's layout.
INTEL_EXT_API bool looks_channels_last(const at::Tensor& tensor);

INTEL_EXT_API bool result_is_channels_last(const Operands& operands, const Geometry& geometry);

}  // namespace intel_ext::ops
