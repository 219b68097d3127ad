// For the rows that join a layer with its neighbours: the layer that an op's arguments stand for.
#pragma once

#include <ATen/record_function.h>

#include "ops/calls.h"
#include "ops/table.h"

// A profile shows a joined layer as the op that it is.
#define INTEL_EXT_RECORD_LAYER(op, arguments) \
  RECORD_FUNCTION(op, c10::ArrayRef<const c10::IValue>((arguments).data(), (arguments).size()))

namespace intel_ext::ops {

// In their schemas.
inline constexpr size_t kLinearArguments = 20;
inline constexpr size_t kConvolutionArguments = 27;
inline constexpr size_t kLinearDtype = 14;
inline constexpr std::array<size_t, 2> kLinearResiduals = {8, 12};  // `before` and `after`

// Each returns what `body` does, or false if the call needs stock ops or a change of layout.
bool with_linear(const Emitter& emit, c10::ArrayRef<c10::IValue> arguments,
                 c10::function_ref<bool(const Layer&)> body);
bool with_convolution(const Emitter& emit, c10::ArrayRef<c10::IValue> arguments,
                      c10::function_ref<bool(const Layer&, const Geometry&)> body);

}  // namespace intel_ext::ops
