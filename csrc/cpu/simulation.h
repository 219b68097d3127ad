// For benchmarks: how long this thread's kernels would take on more cores than the machine has.
#pragma once

namespace intel_ext::cpu {

// While `cores` is set, kernels are cut up for that many, and the caller runs and times each
// worker's share in turn.
struct Simulation {
  int cores = 0;
  double shared_seconds = 0;   // in kernels with several workers
  double longest_seconds = 0;  // in each one's longest share
};

Simulation& simulation();

}  // namespace intel_ext::cpu
