// How Winograd's algorithm cuts up a layer, and what that costs.
#pragma once

#include "cpu/kernels/conv/winograd_filters.h"
#include "cpu/kernels/conv/winograd_inputs.h"
#include "cpu/kernels/matmul/scaled_weights.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET::winograd {

// What each transform of one vector costs, in FMAs: mostly its stores.
inline constexpr double kFilterCost = 110;
inline constexpr double kInputCost = 400;
inline constexpr double kOutputCost = 400;
// Likewise for scaling a transformed input, and for reading a stored filter's planes from memory.
inline constexpr double kScalingCost = 200;
inline constexpr double kReadingCost = 150;

// With 48 cells, transforming the filters is 6% of a block's work.
inline constexpr int64_t kMostCells = 48;
inline constexpr int64_t kFewestCells = 18;

inline bool fits(const Convolution& c) {
  const bool is_square = c.height.kernel == 3 && c.width.kernel == 3;
  const bool is_line = c.filter.taps == c.width.kernel && c.width.kernel >= 5;
  return c.winograd && (is_square || is_line) && c.height.stride == 1 && c.width.stride == 1 &&
         c.filter.groups == 1 && !c.placement.column;
}

// Scaled filters have one layer.
inline bool fits_integers(const Convolution& c) {
  return fits(c) && c.filter.taps == 9 && c.height.kernel == 3;
}

struct Plan {
  Plan(const Convolution& c, Method method, const Threads& threads)
      : panels(c.filter),
        scaled_panels(c.filter, Method::int16_winograd),
        scaled(method == Method::int16_winograd),
        cells(c),
        steps(cells.layers * c.filter.inputs),
        channels(round_up(steps - c.filter.inputs + round_up(c.filter.inputs, kLanes), kLanes)),
        row_bytes(scaled ? 2 * round_up(channels, 2 * kLanes) : 4 * channels),
        slab_steps(even_piece(steps, l2_bytes() / 2 / (kPlanesAtOnce * panels.width * 4))) {
    const double inputs = steps;
    const double vectors = panels.padded_outputs / kLanes;
    // Fewer than 4 rows wait on FMA latency.
    const double products =
        kPlanes * inputs * vectors * max(cells.count, 4) / (scaled ? integer_rate() : 1);
    workers = workers_for(threads, products);
    // A block's transformed input is read once for each panel, slowly enough to come from L3.
    const int64_t most = clamp(2 * l2_bytes() / (kPlanes * row_bytes), kFewestCells, kMostCells);
    // Workers with blocks of their own each take in all filters; those that share a block each
    // transform all its input.
    const auto overhead = [&](int64_t count) {
      return count * inputs * vectors * (scaled ? kReadingCost : kFilterCost) +
             double(cells.count) * cells.layers * ceil_div(c.filter.inputs, kLanes) *
                 (kInputCost + scaled * kScalingCost) * (count + workers - gcd(count, workers)) /
                 count;
    };
    const int64_t fewest = ceil_div(cells.count, most);
    const int64_t even = min(cells.count, round_up(fewest, workers));
    blocks = {cells.count,
              ceil_div(cells.count, overhead(even) < overhead(fewest) ? even : fewest)};
    cost = products + overhead(blocks.count) + cells.count * vectors * kOutputCost;
  }

  static int64_t gcd(int64_t a, int64_t b) { return b == 0 ? a : gcd(b, a % b); }

  Panels panels;
  ScaledPanels scaled_panels;
  bool scaled;
  Cells cells;
  int64_t steps;       // of a sum: the input's channels, for each layer
  int64_t channels;    // the same, with room for whole vectors
  int64_t row_bytes;   // of one plane of one cell's transformed input
  int64_t slab_steps;  // in floats
  int workers;
  Pieces blocks;
  double cost;  // in FMAs
};

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET::winograd
