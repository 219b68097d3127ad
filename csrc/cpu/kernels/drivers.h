// The kernels that walk a whole layer, among which methods.cpp chooses.
#pragma once

#include "cpu/stage.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

// Those that return false leave the output unspecified, and the layer to another. These two do so
// only in integers.
bool dense_convolution(const Convolution&, const Epilogue&, const Threads&);
bool many_row_linear(const Stage&, const Threads&);
void narrow_convolution(const Convolution&, const Epilogue&, const Threads&);
bool depthwise_convolution(const Convolution&, const Epilogue&, const Threads&);
bool winograd_convolution(const Convolution&, Method, const Epilogue&, const Threads&);
void few_row_linear(const Stage&, const Threads&);
void few_output_linear(const Linear&, const Epilogue&, const Threads&);

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
