#include "cpu/kernels/matmul/pack.h"

#include "cpu/kernels/isa/copy.h"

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

void pack_transposed(const Filter& f, const Rows& weight, void* packed, const Threads& threads) {
  // A task reads this many of the weight's rows side by side, from one end to the other.
  constexpr int64_t kSteps = 8;
  const Panels panels(f);
  const bool pairs = uses_pairs(f.compute);
  const int workers = workers_for(threads, 8.0 * f.inputs * ceil_div(f.outputs, kLanes));
  parallel(threads, workers, ceil_div(panels.steps, kSteps), [&](Tasks& tasks) {
    with_dtype(weight.dtype, [&, f, weight, panels](auto dtype) {
      const Dtype rounding = rounding_for(dtype, f.compute);
      for (int64_t task; (task = tasks.next()) >= 0;) {
        const int64_t first = task * kSteps, end = min(first + kSteps, panels.steps);
        for (int64_t panel = 0; panel < panels.count; ++panel) {
          const int64_t column = panel * panels.width, width = panels.width_of(panel);
          char* to = static_cast<char*>(packed) + panels.offset(0, panel) +
                     first * width * panels.lane_bytes;
          for (int64_t step = first; step < end; ++step) {
            for (int64_t j = column; j < column + width;
                 j += kLanes, to += kLanes * panels.lane_bytes) {
              const auto get = [&](int64_t row) INTEL_EXT_ALWAYS {
                const char* from = element(weight.data, dtype, row * weight.stride + j);
                return round_to(load(from, dtype, f.outputs - j), rounding);
              };
              if (pairs) {
                store(to,
                      pair_up(get(2 * step), 2 * step + 1 < f.inputs ? get(2 * step + 1) : Vec{}));
              } else {
                store(to, get(step), f.compute);
              }
            }
          }
        }
      }
    });
  });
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
