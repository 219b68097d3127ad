// Torch's own pool of threads, in the form that the kernels take.
#pragma once

#include <c10/util/FunctionRef.h>

#include <utility>

#include "cpu/kernels.h"
#include "intel_ext/api.h"

namespace intel_ext {

INTEL_EXT_API cpu::Threads threads();

// Runs `body` on this thread inside one region of torch's pool, whose other threads wait for its
// kernels' tasks. A stock op in there has no helpers.
void with_team(c10::function_ref<void()> body);

// How many of this thread's kernels have had helpers.
uint64_t shared_kernels();

// Starts a `cpu::Simulation` on this thread, or with 0 none. Returns the two times of the last.
INTEL_EXT_API std::pair<double, double> simulate_cores(int cores);

// Calls `move(first, end)` for consecutive pieces of `bytes`, on as many threads as that is worth.
void share_bytes(int64_t bytes, c10::function_ref<void(int64_t, int64_t)> move);

}  // namespace intel_ext
