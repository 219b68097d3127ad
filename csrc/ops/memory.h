// Memory for results and for packed weights.
//
// malloc gives large blocks back to the system, and so pays a page fault for every 4 KB of them on
// every pass. Results come instead from one range of huge pages, lowest free address first, which
// also hands out the memory that is likeliest to be in the cache. What does not fit comes from
// torch's allocator. A block is reused only after its tensor's storage has been freed.
#pragma once

#include "ops/calls.h"

namespace intel_ext::ops {

at::Tensor empty_result(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype);
at::Tensor empty_result(at::IntArrayRef sizes, at::ScalarType dtype);

// For memory that lasts.
at::Tensor empty_bytes(int64_t bytes);

// Gives the pages that no result uses back to the system.
INTEL_EXT_API void trim_result_memory();

}  // namespace intel_ext::ops
