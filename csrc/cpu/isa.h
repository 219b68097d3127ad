// Which build of the kernels this process runs.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels.h"

#pragma GCC visibility push(default)
namespace intel_ext::cpu {

struct Kernels;  // table.h

struct Target {
  const char* name;
  const Kernels* kernels;
  bool supported;  // by this CPU and operating system
  bool automatic;  // may be chosen without being named
};

// Every target in this build, narrowest first.
const std::vector<Target>& targets();

// The widest supported target that INTEL_EXT_ISA allows. Throws if that names no target.
const Target& active_target();

// Whether INTEL_EXT_ISA is set.
bool target_is_capped();

// For tests and benchmarks. Throws if the target is unknown or unsupported.
void select_target(const std::string& name);
void use_target(const Target& target);

// From now on, `has_vnni` is false.
void distrust_quads();

}  // namespace intel_ext::cpu
#pragma GCC visibility pop
