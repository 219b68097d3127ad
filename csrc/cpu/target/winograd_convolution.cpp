// 3x3 convolution by Winograd's F(4x4, 3x3): 36 products for a cell of 4x4 outputs, not 144.
//
// A task is one block of cells times one panel. The filters are transformed as they are needed,
// from the same packed weights that the direct kernel reads. Stored, the transformed filters would
// be four times as large, and reading them from memory takes longer than making them.
//
// An output's rounding error follows the size of its whole cell, where the direct kernel's follows
// its own window. So pixels that are far smaller than their cell are *mended*: summed again
// directly.

#include "cpu/target/activations.h"
#include "cpu/target/copy.h"
#include "cpu/target/drivers.h"
#include "cpu/target/epilogue.h"
#include "cpu/target/pack.h"
#include "cpu/target/winograd_transforms.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

using namespace winograd;

// What each transform of one vector costs, in FMAs: mostly its stores.
constexpr double kFilterCost = 110;
constexpr double kInputCost = 400;
constexpr double kOutputCost = 400;

// With 48 cells, transforming the filters is 6% of a block's work.
constexpr int64_t kMostCells = 48;
constexpr int64_t kFewestCells = 18;
constexpr int kPlanesAtOnce = 2 * kPoints;

// A cell's error in one channel is under about 2^-15 of its level, the mean size of its outputs. An
// output below this share of the level may truly be zero, or have the other sign. In pretrained
// ResNets one pixel of a panel in 2,000 has such an output.
constexpr float kDoubtfulOutput = 0x1p-14f;
// A pixel whose channels together are below this share of their levels has lost three bits to
// something outside its window. Those networks have none.
constexpr float kDoubtfulPixel = 0x1p-3f;
// Mending takes about three times as long as the direct kernel, which wins beyond one pixel in so
// many.
constexpr int64_t kPixelsPerMend = 8;

bool fits(const Convolution& c) {
  const auto plain = [](const Axis& a) {
    return a.kernel == 3 && a.stride == 1 && a.dilation == 1;
  };
  // Transformed values do not fit in bf16, and fp32 products take twice as long as pairs.
  return plain(c.height) && plain(c.width) && c.filter.groups == 1 && !uses_pairs(c.filter.compute);
}

// Trained filters have both signs at every tap, which their first few weights show. The others
// count, average, shift or mask, and their users rely on exact sums and on what a tap never reads.
bool has_mixed_taps(const Convolution& c, const Panels& panels) {
  const auto is_mixed = [&](int64_t tap) {
    Ints positive = {}, negative = {};
    for (int64_t panel = 0; panel < panels.count; ++panel) {
      const char* weights = static_cast<const char*>(c.packed) + panels.offset(0, panel);
      const int64_t count = c.filter.inputs * panels.width_of(panel);
      for (int64_t at = tap * count; at < (tap + 1) * count; at += kLanes) {
        const Vec w = load(element(weights, c.filter.compute, at), c.filter.compute);
        positive |= w > 0.f;
        negative |= w < 0.f;
        if (any_lane(positive) && any_lane(negative)) return true;
      }
    }
    return false;
  };
  for (int64_t tap = 0; tap < c.filter.taps; ++tap) {
    if (!is_mixed(tap)) return false;
  }
  return true;
}

struct Plan {
  Plan(const Convolution& c, const Threads& threads)
      : panels(c.filter),
        across(ceil_div(c.width.output, kOutputs)),
        down(ceil_div(c.height.output, kOutputs)),
        cells(c.batch * down * across),
        channels(round_up(c.filter.inputs, kLanes)),
        slab_steps(
            even_piece(c.filter.inputs, l2_bytes() / 2 / (kPlanesAtOnce * panels.width * 4))) {
    const double inputs = c.filter.inputs;
    const double vectors = panels.padded_outputs / kLanes;
    // Fewer than 4 rows wait on FMA latency.
    const double products = kPlanes * inputs * vectors * max(cells, 4);
    workers = workers_for(threads, products);
    // A block's transformed input is read once for each panel, slowly enough to come from L3.
    const int64_t most = clamp(2 * l2_bytes() / (kPlanes * channels * 4), kFewestCells, kMostCells);
    // Workers with blocks of their own each transform all filters; those that share a block each
    // transform all its input.
    const auto overhead = [&](int64_t count) {
      return count * inputs * vectors * kFilterCost +
             double(cells) * (channels / kLanes) * kInputCost *
                 (count + workers - gcd(count, workers)) / count;
    };
    const int64_t fewest = ceil_div(cells, most);
    const int64_t even = min(cells, round_up(fewest, workers));
    blocks = {cells, ceil_div(cells, overhead(even) < overhead(fewest) ? even : fewest)};

    const double direct = 9 * inputs * vectors * c.batch * c.height.output * c.width.output;
    wins = products + overhead(blocks.count) + cells * vectors * kOutputCost < 0.9 * direct;
  }

  static int64_t gcd(int64_t a, int64_t b) { return b == 0 ? a : gcd(b, a % b); }

  Panels panels;
  int64_t across;  // cells
  int64_t down;
  int64_t cells;
  int64_t channels;  // of the input, in whole vectors
  int64_t slab_steps;
  int workers;
  Pieces blocks;
  bool wins;
};

template <Dtype kDtype, bool kWhole>
INTEL_EXT_INLINE void transform_cell(const char* const (&pixels)[kPoints][kPoints], int64_t channel,
                                     int64_t count, Dtype rounding, float* to, int64_t plane) {
  Vec half[kPoints][kPoints];
  for (int x = 0; x < kPoints; ++x) {
    Vec d[kPoints];
    INTEL_EXT_UNROLL
    for (int y = 0; y < kPoints; ++y) {
      d[y] = load(element(pixels[x][y], kDtype, channel), kDtype, kWhole ? kLanes : count);
    }
    if (rounding != Dtype::f32) {
      INTEL_EXT_UNROLL
      for (int y = 0; y < kPoints; ++y) d[y] = round_to(d[y], rounding);
    }
    transform_input(d, half[x]);
  }
  for (int y = 0; y < kPoints; ++y) {
    Vec d[kPoints], t[kPoints];
    INTEL_EXT_UNROLL
    for (int x = 0; x < kPoints; ++x) d[x] = half[x][y];
    transform_input(d, t);
    INTEL_EXT_UNROLL
    for (int x = 0; x < kPoints; ++x, to += plane) store(to, t[x]);
  }
}

// Writes the 12 planes of one pair of vertical points, for `count` consecutive weights of each tap.
template <Dtype kDtype, int kPair>
void transform_filters(const char* taps, int64_t tap_stride, int64_t count, float* to,
                       int64_t plane) {
  for (int64_t at = 0; at < count; at += kLanes) {
    Vec rows[2][3];
    INTEL_EXT_UNROLL
    for (int x = 0; x < 3; ++x) {
      const auto tap = [&](int y) __attribute__((always_inline)) {
        return load(element(taps, kDtype, (3 * y + x) * tap_stride + at), kDtype);
      };
      transform_filter<kPair>(tap(0), tap(1), tap(2), rows[0][x], rows[1][x]);
    }
    INTEL_EXT_UNROLL
    for (int y = 0; y < 2; ++y) {
      const auto& [g0, g1, g2] = rows[y];
      Vec u[kPoints];
      transform_filter<0>(g0, g1, g2, u[0], u[1]);
      transform_filter<1>(g0, g1, g2, u[2], u[3]);
      transform_filter<2>(g0, g1, g2, u[4], u[5]);
      INTEL_EXT_UNROLL
      for (int x = 0; x < kPoints; ++x) store(to + (y * kPoints + x) * plane + at, u[x]);
    }
  }
}

INTEL_EXT_INLINE Vec smallest(const Vec (&x)[kOutputs]) {
  return at_most(at_most(x[0], x[1]), at_most(x[2], x[3]));
}

class Worker {
 public:
  Worker(const Convolution& c, const Plan& plan, const Epilogue& epilogue)
      : c_(c), plan_(plan), epilogue_(epilogue), finish_(finish_for(epilogue)) {
    const int64_t cells = plan.blocks[0].count;
    const int64_t width = plan.panels.width;
    // The extra line keeps the planes in different cache sets.
    input_plane_ = round_up(cells * plan.channels, 32) + 16;
    filter_plane_ = round_up(plan.slab_steps * width, 32) + 16;
    carve_scratch([&](const auto& take) {
      take(inputs_, kPlanes * input_plane_ * sizeof(float));
      take(filters_, kPlanesAtOnce * filter_plane_ * sizeof(float));
      take(sums_, cells * kPlanes * width * sizeof(float));
      take(outputs_, cells * kOutputs * kOutputs * width * sizeof(float));
      take(zeros_, plan.channels * sizeof(float));
      take(window_, (c.filter.taps * c.filter.inputs + kLanes) * sizeof(float));
    });
    __builtin_memset(zeros_, 0, plan.channels * sizeof(float));
  }

  // Returns how many pixels it had to mend.
  int64_t run(int64_t task) {
    mended_ = 0;
    const int64_t panel = task % plan_.panels.count;
    enter_block(plan_.blocks[task / plan_.panels.count]);
    with_dtype(c_.filter.compute, [&](auto dtype) { multiply<decltype(dtype)::kDtype>(panel); });
    for (int64_t cell = 0; cell < block_.count;) {
      const int64_t count =
          min(block_.count - cell, plan_.across - (block_.first + cell) % plan_.across);
      finish_cells({cell, count}, panel);
      cell += count;
    }
    return mended_;
  }

  bool all_finite() const { return sum_lanes(poison_) == 0; }

 private:
  struct Corner {
    int64_t image, y, x;
  };

  Corner corner(int64_t cell) const {
    const int64_t index = block_.first + cell;
    const int64_t row = index / plan_.across;
    return {row / plan_.down, row % plan_.down * kOutputs, index % plan_.across * kOutputs};
  }

  // The channels at a position of the padded input.
  const char* input_at(int64_t image, int64_t y, int64_t x) const {
    const int64_t row = y - c_.height.padding, column = x - c_.width.padding;
    if (row < 0 || row >= c_.height.input || column < 0 || column >= c_.width.input) return zeros_;
    return element(
        c_.input, c_.input_dtype,
        image * c_.batch_stride + row * c_.height.input_stride + column * c_.width.input_stride);
  }

  void enter_block(Span block) {
    if (block.first == block_.first) return;
    block_ = block;
    with_dtype(c_.input_dtype, [&](auto dtype) { transform_inputs<decltype(dtype)::kDtype>(); });
  }

  template <Dtype kDtype>
  void transform_inputs() const {
    const Dtype rounding = rounding_for(kDtype, c_.filter.compute);
    const int64_t channels = c_.filter.inputs;
    const int64_t plane = input_plane_;
    for (int64_t cell = 0; cell < block_.count; ++cell) {
      const Corner at = corner(cell);
      const char* pixels[kPoints][kPoints];
      for (int x = 0; x < kPoints; ++x) {
        for (int y = 0; y < kPoints; ++y) pixels[x][y] = input_at(at.image, at.y + y, at.x + x);
      }
      float* to = inputs_ + cell * plan_.channels;
      int64_t j = 0;
      for (; j + kLanes <= channels; j += kLanes) {
        transform_cell<kDtype, true>(pixels, j, kLanes, rounding, to + j, plane);
      }
      if (j < channels)
        transform_cell<kDtype, false>(pixels, j, channels - j, rounding, to + j, plane);
    }
  }

  template <Dtype kDtype>
  void multiply(int64_t panel) const {
    const int64_t width = plan_.panels.width_of(panel);
    const int64_t inputs = c_.filter.inputs;
    const char* weights = static_cast<const char*>(c_.packed) + plan_.panels.offset(0, panel);
    // The tiles share out the prefetching of the next panel.
    Prefetch prefetch =
        prefetch_of(c_.packed, plan_.panels.group_bytes, plan_.panels.offset(0, panel + 1),
                    plan_.panels.offset(0, 1), kPlanes * inputs * tiles_in(block_.count, width));
    constexpr decltype(&transform_filters<kDtype, 0>) kTransforms[] = {
        transform_filters<kDtype, 0>, transform_filters<kDtype, 1>, transform_filters<kDtype, 2>};
    for (int64_t first = 0; first < inputs; first += plan_.slab_steps) {
      const int64_t steps = min(plan_.slab_steps, inputs - first);
      for (int plane = 0; plane < kPlanes; ++plane) {
        if (plane % kPlanesAtOnce == 0) {
          kTransforms[plane / kPlanesAtOnce](element(weights, kDtype, first * width),
                                             inputs * width, steps * width, filters_,
                                             filter_plane_);
        }
        multiply_strip({inputs_ + plane * input_plane_ + first, plan_.channels * 4, block_.count,
                        steps, filters_ + plane % kPlanesAtOnce * filter_plane_, width, false,
                        sums_ + plane * width, kPlanes * width, first > 0},
                       prefetch);
      }
    }
  }

  // For cells that lie side by side.
  void finish_cells(Span cells, int64_t panel) {
    const int64_t width = plan_.panels.width_of(panel);
    const int64_t row_floats = cells.count * kOutputs * width;
    const Corner at = corner(cells.first);
    const int64_t column = panel * plan_.panels.width;
    const int64_t rows = min(kOutputs, c_.height.output - at.y);
    const auto region = [&](int64_t y) {
      return Region{(at.image * c_.height.output + at.y + y) * c_.width.output + at.x, column,
                    min(cells.count * kOutputs, c_.width.output - at.x),
                    min(width, c_.filter.outputs - column)};
    };
    for (int64_t y = 0; y < rows; ++y) prefetch_region(epilogue_, region(y));

    for (int64_t cell = 0; cell < cells.count; ++cell) {
      float* outputs = outputs_ + cell * kOutputs * width;
      Vec levels[kMaxVectors];
      if (transform_sums(sums_ + (cells.first + cell) * kPlanes * width, width, outputs, row_floats,
                         levels)) {
        mend_cell({at.image, at.y, at.x + cell * kOutputs}, panel, outputs, row_floats, levels);
      }
    }
    for (int64_t y = 0; y < rows; ++y)
      finish_(epilogue_, outputs_ + y * row_floats, width, region(y));
  }

  // Writes one cell's outputs and levels. Returns whether any of its pixels can be in doubt.
  INTEL_EXT_INLINE bool transform_sums(const float* sums, int64_t width, float* outputs,
                                       int64_t row_floats, Vec* levels) {
    // Over the panel: the levels, and each pixel's sizes.
    Vec all_levels = {}, sizes[kOutputs][kOutputs];
    Ints doubtful = {};
    for (int64_t j = 0; j < width; j += kLanes) {
      const float* from = sums + j;
      Vec half[kPoints][kOutputs];
      for (int y = 0; y < kPoints; ++y) {
        Vec m[kPoints];
        INTEL_EXT_UNROLL
        for (int x = 0; x < kPoints; ++x, from += width) m[x] = load(from);
        transform_output(m, half[y]);
      }
      // The sum at (a, a) stands in where all outputs cancel, as an edge filter's do on a flat
      // cell.
      Vec total = absolute(load(sums + j + (2 * kPoints + 2) * width)), least = splat(kInfinity);
      float* to = outputs + j;
      for (int x = 0; x < kOutputs; ++x, to += width) {
        Vec m[kPoints], out[kOutputs];
        INTEL_EXT_UNROLL
        for (int y = 0; y < kPoints; ++y) m[y] = half[y][x];
        transform_output(m, out);
        INTEL_EXT_UNROLL
        for (int y = 0; y < kOutputs; ++y) {
          store(to + y * row_floats, out[y]);
          out[y] = absolute(out[y]);
          sizes[x][y] = j == 0 ? out[y] : sizes[x][y] + out[y];
        }
        total += out[0] + out[1] + (out[2] + out[3]);
        least = at_most(least, smallest(out));
      }
      const Vec level = levels[j / kLanes] = total * (1.f / (kOutputs * kOutputs));
      all_levels += level;
      doubtful |= least < kDoubtfulOutput * level;
    }
    poison_ += all_levels * 0.f;
    const Vec floor =
        smallest({smallest(sizes[0]), smallest(sizes[1]), smallest(sizes[2]), smallest(sizes[3])});
    return any_lane(doubtful) || sum_lanes(floor - kDoubtfulPixel * all_levels) < 0;
  }

  void mend_cell(Corner at, int64_t panel, float* outputs, int64_t row_floats, const Vec* levels) {
    const int64_t width = plan_.panels.width_of(panel);
    for (int64_t y = 0; y < min(kOutputs, c_.height.output - at.y); ++y) {
      for (int64_t x = 0; x < min(kOutputs, c_.width.output - at.x); ++x) {
        float* pixel = outputs + y * row_floats + x * width;
        Vec margin = {};
        int doubtful = 0;
        for (int64_t v = 0; v < width / kLanes; ++v) {
          const Vec size = absolute(load(pixel + v * kLanes));
          margin += size - kDoubtfulPixel * levels[v];
          doubtful |= any_lane(size < kDoubtfulOutput * levels[v]) << v;
        }
        if (sum_lanes(margin) < 0) doubtful = ~0;
        if (doubtful) mend({at.image, at.y + y, at.x + x}, panel, doubtful, pixel);
      }
    }
  }

  // `vectors` has a bit for each one to mend.
  void mend(Corner at, int64_t panel, int vectors, float* pixel) {
    const int64_t width = plan_.panels.width_of(panel);
    const int64_t inputs = c_.filter.inputs, steps = plan_.panels.steps;
    for (int64_t tap = 0; tap < c_.filter.taps; ++tap) {
      convert(window_ + tap * inputs, Dtype::f32,
              input_at(at.image, at.y + tap / 3, at.x + tap % 3), c_.input_dtype, inputs,
              c_.filter.compute);
    }
    Ints filled = {};
    for (int64_t i = 0; i < steps; i += kLanes)
      filled |= load(window_ + i, Dtype::f32, steps - i) != 0.f;
    if (!any_lane(filled)) return (void)__builtin_memset(pixel, 0, width * sizeof(float));

    ++mended_;
    const char* weights = static_cast<const char*>(c_.packed) + plan_.panels.offset(0, panel);
    with_dtype(c_.filter.compute, [&](auto dtype) {
      for (int64_t j = 0; j < width; j += kLanes) {
        if (!(vectors >> j / kLanes & 1)) continue;
        Vec sums[9] = {};  // one for each tap, to hide the latency of FMA
        for (int64_t i = 0; i < inputs; ++i) {
          INTEL_EXT_UNROLL
          for (int tap = 0; tap < 9; ++tap) {
            const int64_t step = tap * inputs + i;
            sums[tap] += window_[step] * load(element(weights, dtype, step * width + j), dtype);
          }
        }
        INTEL_EXT_UNROLL
        for (int tap = 1; tap < 9; ++tap) sums[0] += sums[tap];
        store(pixel + j, sums[0]);
      }
    });
  }

  const Convolution& c_;
  const Plan& plan_;
  const Epilogue& epilogue_;
  const Finish finish_;
  int64_t input_plane_;
  int64_t filter_plane_;
  float* inputs_;   // [plane][cell][channel]
  float* filters_;  // [plane][step][output channel]
  float* sums_;     // [cell][plane][output channel]
  float* outputs_;  // [row][column][output channel]
  char* zeros_;
  float* window_;  // [tap][channel]
  int64_t mended_ = 0;
  Span block_ = {-1, 0};
  Vec poison_ = {};  // zero times every sum
};

}  // namespace

bool winograd_convolution(const Convolution& c, const Epilogue& epilogue, const Threads& threads) {
  if (!fits(c)) return false;
  const Plan plan(c, threads);
  if (!plan.wins || !has_mixed_taps(c, plan.panels)) return false;
  // Shared, so that whether it runs out does not depend on which thread took which task.
  int64_t allowance =
      c.batch * c.height.output * c.width.output * plan.panels.count / kPixelsPerMend;
  bool stands = true;
  parallel(threads, plan.workers, plan.blocks.count * plan.panels.count, [&](Tasks& tasks) {
    Worker worker(c, plan, epilogue);
    for (int64_t task; __atomic_load_n(&stands, __ATOMIC_RELAXED) && (task = tasks.next()) >= 0;) {
      const int64_t mended = worker.run(task);
      // The transforms spread an infinity over its whole cell, as NaN, and may overflow by
      // themselves.
      if (!worker.all_finite() ||
          (mended > 0 && __atomic_sub_fetch(&allowance, mended, __ATOMIC_RELAXED) < 0)) {
        __atomic_store_n(&stands, false, __ATOMIC_RELAXED);
      }
    }
  });
  return stands;
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
