// Packed weights as scaled 16-bit integers.
//
// For the direct kernel: [panel][block][scales, then steps][output channel], and then the balance.
// For Winograd:          [panel][block][plane][scales, then steps][output channel], likewise.
//
// The *balance* is the size of the weights that meet each input. They are divided by it and the
// inputs multiplied, which leaves the weights of all inputs equally large. Whatever an input row
// holds, the error of its outputs is then that of unrelated operands.
#pragma once

#include "cpu/kernels/conv/winograd_transforms.h"
#include "cpu/kernels/matmul/pack.h"
#include "cpu/kernels/matmul/scaled.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

// Of a filter with one group.
struct ScaledPanels {
  ScaledPanels(const Filter& f, Method method)
      : panels(f),
        planes(method == Method::int16_winograd ? winograd::kPlanes : 1),
        blocks(planes > 1 ? f.inputs : f.taps * f.inputs, f.compute, method),
        lane_bytes(planes * (blocks.count + blocks.steps) * kStepBytes),
        weight_bytes(panels.padded_outputs * lane_bytes) {}

  // Of one plane.
  int64_t block_bytes(int64_t panel, int64_t block) const {
    return (1 + ceil_div(blocks[block].count, 2)) * panels.width_of(panel) * kStepBytes;
  }
  int64_t offset(int64_t panel, int64_t block, int64_t plane = 0) const {
    return panel * panels.width * lane_bytes + block * planes * block_bytes(panel, 0) +
           plane * block_bytes(panel, block);
  }
  const float* balance(const void* scaled) const {
    return reinterpret_cast<const float*>(static_cast<const char*>(scaled) + weight_bytes);
  }

  Panels panels;
  int64_t planes;
  Blocks blocks;
  int64_t lane_bytes;  // of one output channel
  int64_t weight_bytes;
};

int64_t scaled_bytes(const Filter& filter, Method method);
bool scale_weights(const Filter& filter, Method method, const void* packed, void* scaled,
                   const Threads& threads);

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
