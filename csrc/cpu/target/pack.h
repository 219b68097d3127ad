// The layout in which convolution kernels read their weights.
//
// Dense:     [group][panel][tap][step][output channel of the panel], in the compute dtype.
// Depthwise: [vector of output channels][input channel of the group][tap][lane], as floats.
// Channels that only fill up a vector, or a pair, hold zeros.
#pragma once

#include "cpu/target/tile.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

// Whether the depthwise kernel takes it: several groups fit in one vector, inputs and outputs both.
constexpr bool is_depthwise(const Filter& f) {
  return !f.far_apart && f.groups > 1 && f.outputs < kLanes && kLanes % f.outputs == 0 &&
         f.inputs <= f.outputs;
}

struct Panels {
  explicit Panels(const Filter& f)
      : padded_outputs(round_up(f.outputs, kLanes)),
        width(panel_width(f.outputs)),
        count(ceil_div(f.outputs, width)),
        tap_steps(steps_for(f.inputs, f.compute)),
        steps(f.taps * tap_steps),
        lane_bytes(uses_pairs(f.compute) ? kStepBytes : size_of(f.compute)),
        group_bytes(padded_outputs * steps * lane_bytes) {}

  int64_t width_of(int64_t panel) const { return min(width, padded_outputs - panel * width); }
  int64_t offset(int64_t group, int64_t panel) const {
    return group * group_bytes + panel * width * steps * lane_bytes;
  }

  int64_t padded_outputs;
  int64_t width;  // of every panel but a group's last
  int64_t count;  // in each group
  int64_t tap_steps;
  int64_t steps;
  int64_t lane_bytes;  // of one output channel in one step
  int64_t group_bytes;
};

int64_t packed_bytes(const Filter& filter);
void pack_transposed(const Filter& filter, const Rows& weight, void* packed,
                     const Threads& threads);
void pack(const Filter& filter, const PlainWeight& weight, void* packed, const Threads& threads);

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
