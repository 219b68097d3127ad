// The kernels that walk a whole layer.
#pragma once

#include "cpu/kernels.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

void dense_convolution(const Convolution&, const Epilogue&, const Threads&);
void depthwise_convolution(const Convolution&, const Epilogue&, const Threads&);
void many_row_linear(const Linear&, const Epilogue&, const Threads&);
void few_row_linear(const Linear&, const Epilogue&, const Threads&);

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
