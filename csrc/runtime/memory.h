// Memory for results and for packed weights.
//
// malloc gives large blocks back to the system, and so pays a page fault for every 4 KB of them on
// every pass. Results come instead from one range of huge pages, lowest free address first, which
// also hands out the memory that is likeliest to be in the cache. What does not fit comes from
// torch's allocator. A block is reused only after its tensor's storage has been freed.
#pragma once

#include "intel_ext/api.h"

namespace intel_ext {

c10::Allocator& result_allocator();
at::Tensor empty_result(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype);
at::Tensor empty_result(at::IntArrayRef sizes, at::ScalarType dtype);

// While one exists, this thread's results may grow the range past its usual size. Training keeps
// every activation until the backward pass, and needs the same memory again for each step.
struct TrainingMemory {
  TrainingMemory();
  ~TrainingMemory();
};

// For memory that lasts.
at::Tensor empty_bytes(int64_t bytes);

// From now on, large tensors that stock ops make come from the range too whenever `use` says so.
enum class PoolUse { none, inference, training };
void pool_stock_results(PoolUse (*use)());

// Gives the pages that no result uses back to the system, and those of results that are freed
// before the range is next used.
INTEL_EXT_API void trim_result_memory();

// A model holds one, so that the range is trimmed when the model goes.
struct INTEL_EXT_API PoolLease {
  PoolLease();
  PoolLease(const PoolLease&) = delete;
  ~PoolLease();

  // For archives, which hold none: a weight that was in steady use has been freed.
  static void note_end_of_model();
};

}  // namespace intel_ext
