// Torch's own pool of threads, in the form that the kernels take.
#pragma once

#include "cpu/kernels.h"

namespace intel_ext {

cpu::Threads threads();

}  // namespace intel_ext
