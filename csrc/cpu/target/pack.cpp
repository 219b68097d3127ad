#include "cpu/target/pack.h"

#include "cpu/target/copy.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// Of an input channel and tap, among one output channel's weights.
int64_t position(const Filter& f, bool channels_last, int64_t channel, int64_t tap) {
  return channels_last ? tap * f.inputs + channel : channel * f.taps + tap;
}

// Writes up to kLanes output channels, from `first` on, as floats in [weight's own order][lane].
void gather_channels(const Filter& f, const PlainWeight& weight, int64_t first, int64_t count,
                     float* rows, float* lanes) {
  const int64_t length = f.inputs * f.taps;
  convert(rows, Dtype::f32, element(weight.data, weight.dtype, first * length), weight.dtype,
          count * length, f.compute);
  __builtin_memset(rows + count * length, 0, (kLanes - count) * length * sizeof(float));
  transpose_rows({lanes, Dtype::f32, kLanes}, {rows, Dtype::f32, length}, kLanes, length);
}

void scatter_steps(const Filter& f, bool channels_last, const float* lanes, char* to,
                   int64_t step_bytes) {
  for (int64_t tap = 0; tap < f.taps; ++tap) {
    const auto get = [&](int64_t c) {
      return c < f.inputs ? load(lanes + position(f, channels_last, c, tap) * kLanes) : Vec{};
    };
    if (uses_pairs(f.compute)) {
      for (int64_t c = 0; c < f.inputs; c += 2, to += step_bytes) {
        store(to, pair_up(get(c), get(c + 1)));
      }
    } else {
      for (int64_t c = 0; c < f.inputs; ++c, to += step_bytes) store(to, get(c), f.compute);
    }
  }
}

}  // namespace

int64_t packed_bytes(const Filter& f) {
  if (is_depthwise(f))
    return round_up(f.groups * f.outputs, kLanes) * f.inputs * f.taps * sizeof(float);
  return f.groups * Panels(f).group_bytes;
}

void pack(const Filter& f, const PlainWeight& weight, void* packed, const Threads& threads) {
  const Panels panels(f);
  const int64_t length = f.inputs * f.taps;
  const int64_t group_vectors = ceil_div(f.outputs, kLanes);
  const int64_t vectors =
      is_depthwise(f) ? ceil_div(f.groups * f.outputs, kLanes) : f.groups * group_vectors;
  parallel(threads, workers_for(threads, 16.0 * vectors * length), vectors, [&](Tasks& tasks) {
    float* rows = reinterpret_cast<float*>(scratch(2 * length * kVectorBytes));
    float* lanes = rows + length * kLanes;
    for (int64_t task; (task = tasks.next()) >= 0;) {
      if (is_depthwise(f)) {
        const int64_t first = task * kLanes;
        gather_channels(f, weight, first, min(kLanes, f.groups * f.outputs - first), rows, lanes);
        for (int64_t i = 0; i < length; ++i) {
          const Vec w =
              load(lanes + position(f, weight.channels_last, i / f.taps, i % f.taps) * kLanes);
          store(static_cast<float*>(packed) + (task * length + i) * kLanes, w);
        }
        continue;
      }
      const int64_t group = task / group_vectors;
      const int64_t channel = task % group_vectors * kLanes;
      const int64_t panel = channel / panels.width;
      gather_channels(f, weight, group * f.outputs + channel, min(kLanes, f.outputs - channel),
                      rows, lanes);
      char* to = static_cast<char*>(packed) + panels.offset(group, panel) +
                 channel % panels.width * panels.lane_bytes;
      scatter_steps(f, weight.channels_last, lanes, to, panels.width_of(panel) * panels.lane_bytes);
    }
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
