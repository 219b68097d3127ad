// Our kernels in place of stock ones, for code that no tracer sees.
//
// They sit at the CPU dispatch key, below autograd and autocast, or else in place of a composite
// kernel. They are live only on a thread that has asked for them. Each passes whatever it does not
// cover, bad arguments included, to torch's own.
#pragma once

#include <ATen/core/operator_name.h>

#include "intel_ext/api.h"

namespace intel_ext::overrides {

// The last two say what recurrent layers multiply in.
enum Family { kStockOps = 1, kRecurrent = 2, kInBfloat16 = 4, kInHalf = 8 };

// A sum of families, for this thread, or -1 to follow the process. Returns a value that restores
// the earlier setting.
INTEL_EXT_API int set_live(int families);
INTEL_EXT_API void set_live_in_process(int families);

// Takes over torchvision's ROIAlign and NMS too, if it has been loaded by now.
INTEL_EXT_API void cover_torchvision();

INTEL_EXT_API bool is_live(Family family);
// For an override that saves other tensors than stock does. Checkpointing must then find it as live
// when it repeats the call in the backward pass.
bool is_live_above_autograd(Family family);
std::optional<at::ScalarType> live_dtype();

// Whether intel_ext has an op of the same name and schema as this one of aten, which is that op
// with the overrides live. A TorchScript graph runs outside any call of ours, and so needs them.
bool has_namesake(const c10::OperatorName& name);

}  // namespace intel_ext::overrides
