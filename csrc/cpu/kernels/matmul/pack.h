// The layout in which convolution kernels read their weights.
//
// Dense:     [group][panel][tap][step][output channel of the panel], in the compute dtype.
// Depthwise: [vector of output channels][input channel of the group][tap][lane], as floats.
// Channels that only fill up a vector, or a pair, hold zeros.
#pragma once

#include "cpu/kernels/matmul/tile.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

// Whether the depthwise or the narrow kernel takes it: several groups fit in one vector, inputs and
// outputs both.
constexpr bool is_depthwise(const Filter& f) {
  return !f.needs_panels && f.groups > 1 && f.outputs < kLanes && kLanes % f.outputs == 0 &&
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

// Reads one vector of output channels of dense packed weights in one group, as floats.
template <Dtype kCompute>
class PackedVector {
 public:
  PackedVector(const Panels& panels, const void* packed, int64_t output)
      : first_(static_cast<const char*>(packed) + panels.offset(0, output / panels.width) +
               output % panels.width * panels.lane_bytes),
        step_bytes_(panels.width_of(output / panels.width) * panels.lane_bytes),
        tap_bytes_(panels.tap_steps * step_bytes_) {}

  // With `further`, of the outputs so far on in the same panel.
  INTEL_EXT_INLINE Vec operator()(int64_t tap, int64_t input, int64_t further = 0) const {
    const char* steps = first_ + tap * tap_bytes_ +
                        further * (uses_pairs(kCompute) ? kStepBytes : size_of(kCompute));
    if constexpr (!uses_pairs(kCompute)) return load(steps + input * step_bytes_, kCompute);
    const Bits pairs = (Bits)load(steps + (input >> 1) * step_bytes_);
    return (Vec)(pairs << static_cast<uint32_t>(input & 1 ? 0 : 16) & 0xffff0000);
  }

 private:
  const char* first_;
  int64_t step_bytes_;
  int64_t tap_bytes_;
};

int64_t packed_bytes(const Filter& filter);
void pack_transposed(const Filter& filter, const Rows& weight, void* packed,
                     const Threads& threads);
void pack(const Filter& filter, const PlainWeight& weight, void* packed, const Threads& threads);

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
