// Convolution with layers of 3x3 taps by Winograd's F(4x4, 3x3): 36 products for a cell of 4x4
// outputs, not 144.
//
// A task is one block of cells times one panel. In floats, the filters are transformed as they are
// needed, from the same packed weights that the direct kernel reads: reading them from memory, four
// times as large, takes longer than making them. As scaled integers they are stored.
//
// An output's rounding error follows the size of its whole cell, where the direct kernel's follows
// its own window. So pixels that are far smaller than their cell are *mended*: summed again
// directly.

#include "cpu/kernels/conv/winograd_plan.h"
#include "cpu/kernels/drivers.h"
#include "cpu/kernels/isa/activations.h"
#include "cpu/kernels/isa/copy.h"
#include "cpu/kernels/matmul/epilogue.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

using namespace winograd;

// A cell's error in one channel is under about 2^-15 of its level, the mean size of its outputs. An
// output below this share of the level may truly be zero, or have the other sign. In pretrained
// ResNets one pixel of a panel in 2,000 has such an output. Integers are too coarse for this test,
// and so take only dense weights, whose outputs are small together or not at all.
constexpr float kDoubtfulOutput = 0x1p-14f;
// A pixel whose channels together are below this share of their levels has lost three bits to
// something outside its window. Those networks have none.
constexpr float kDoubtfulPixel = 0x1p-3f;
// Mending takes about three times as long as the direct kernel, which wins beyond one pixel in so
// many.
constexpr int64_t kPixelsPerMend = 8;

// Writes the planes of one pair of points, for some steps of a whole panel.
template <Dtype kDtype, int kPair>
void transform_filters(const Filter f, const PackedVector<kDtype> weights, Span steps,
                       int64_t width, float* to, int64_t plane) {
  for (int64_t done = 0; done < steps.count;) {
    const int64_t first_tap = (steps.first + done) / f.inputs * 9;
    const int64_t first = (steps.first + done) % f.inputs,
                  end = min(f.inputs, first + steps.count - done);
    const auto layer = [&](int64_t taps) INTEL_EXT_ALWAYS {
      for (int64_t i = first; i < end; ++i) {
        for (int64_t j = 0; j < width; j += kLanes, to += kLanes) {
          transform_taps<kPair>(
              [&](int tap)
                  INTEL_EXT_ALWAYS { return tap < taps ? weights(first_tap + tap, i, j) : Vec{}; },
              to, plane);
        }
      }
    };
    first_tap + 9 <= f.taps ? layer(9) : layer(f.taps - first_tap);
    done += end - first;
  }
}

INTEL_EXT_INLINE Vec smallest(const Vec (&x)[kOutputs]) {
  return at_most(at_most(x[0], x[1]), at_most(x[2], x[3]));
}

class Worker {
 public:
  // `allowance` is how many pixels may still be mended. It is shared, so that whether it runs out
  // does not depend on which thread took which task.
  Worker(const Convolution& c, const Plan& plan, const Epilogue& epilogue, int64_t& allowance)
      : c_(c),
        plan_(plan),
        epilogue_(epilogue),
        finish_(finish_for(epilogue)),
        allowance_(allowance),
        most_cells_(plan.blocks[0].count),
        doubtful_output_(plan.scaled ? 0 : kDoubtfulOutput) {
    const int64_t cells = most_cells_, width = plan.panels.width;
    const Blocks& blocks = plan.scaled_panels.blocks;
    // The extra line keeps the planes in different cache sets.
    input_plane_ = round_up(cells * plan.row_bytes / 4, 32) + 16;
    float_plane_ = round_up(plan.scaled ? blocks.length : plan.slab_steps * width, 32) + 16;
    carve_scratch([&](const auto& take) {
      take(inputs_, kPlanes * input_plane_ * sizeof(float));
      take(scales_, plan.scaled * blocks.count * kPlanes * cells * sizeof(float));
      take(floats_, (plan.scaled ? kPlanes : kPlanesAtOnce) * float_plane_ * sizeof(float));
      take(sums_, cells * kPlanes * width * sizeof(float));
      take(outputs_, cells * kOutputs * kOutputs * width * sizeof(float));
      take(zeros_, plan.channels * sizeof(float));
      take(window_, (c.filter.taps * c.filter.inputs + kLanes) * sizeof(float));
    });
    __builtin_memset(zeros_, 0, plan.channels * sizeof(float));
  }

  bool run(int64_t task) {
    mended_ = 0;
    const int64_t panel = task % plan_.panels.count;
    if (!enter_block(plan_.blocks[task / plan_.panels.count])) return false;
    if (plan_.scaled) {
      multiply_scaled(panel);
    } else {
      with_dtype(c_.filter.compute, [&](auto dtype) { multiply<decltype(dtype)::kDtype>(panel); });
    }
    for (int64_t cell = 0; cell < block_.count;) {
      const int64_t in_row = plan_.cells.is_line ? 1 : plan_.cells.in_row;
      const int64_t count = min(block_.count - cell, in_row - (block_.first + cell) % in_row);
      finish_cells({cell, count}, panel);
      cell += count;
    }
    // The transforms spread an infinity over its whole cell, as NaN, and may overflow by
    // themselves.
    return sum_lanes(poison_) == 0 &&
           (mended_ == 0 || __atomic_sub_fetch(&allowance_, mended_, __ATOMIC_RELAXED) >= 0);
  }

 private:
  Corner corner(int64_t cell) const { return plan_.cells.corner(block_.first + cell); }

  bool enter_block(Span block) {
    if (block.first == block_.first) return true;
    block_ = block;
    bool done = false;
    with_dtype(c_.input_dtype,
               [&](auto dtype) { done = transform_inputs<decltype(dtype)::kDtype>(); });
    return done;
  }

  float* scales_of(int64_t block, int64_t plane) const {
    return scales_ + (block * kPlanes + plane) * most_cells_;
  }

  template <Dtype kDtype>
  bool transform_inputs() const {
    const Dtype rounding = plan_.scaled ? Dtype::f32 : rounding_for(kDtype, c_.filter.compute);
    for (int64_t cell = 0; cell < block_.count; ++cell) {
      const Corner at = corner(cell);
      float* const row = inputs_ + cell * plan_.row_bytes / 4;
      const Blocks& blocks = plan_.scaled_panels.blocks;
      const int64_t inputs = c_.filter.inputs;
      // Each block of integers, or else each layer.
      for (int64_t block = 0; block < (plan_.scaled ? blocks.count : plan_.cells.layers); ++block) {
        const CellInput input({c_, plan_.cells, at, plan_.scaled ? 0 : block, zeros_});
        const auto [first, count] = plan_.scaled ? blocks[block] : Span{0, inputs};
        float* const to = plan_.scaled ? floats_ : row + block * inputs;
        const int64_t plane = plan_.scaled ? float_plane_ : input_plane_;
        input.transform<kDtype>({first, count}, rounding, to, plane);
        if (plan_.scaled && !scale_rows({floats_, Dtype::f32, plane}, kPlanes, count,
                                        plan_.scaled_panels.balance(c_.scaled) + first,
                                        {reinterpret_cast<char*>(row) + 2 * first, input_plane_ * 4,
                                         scales_of(block, 0) + cell, most_cells_})) {
          return false;
        }
      }
    }
    return true;
  }

  template <Dtype kDtype>
  void multiply(int64_t panel) const {
    const int64_t width = plan_.panels.width_of(panel);
    const int64_t inputs = plan_.steps;
    // The tiles share out the prefetching of the next panel.
    Prefetch prefetch =
        prefetch_of(c_.packed, plan_.panels.group_bytes, plan_.panels.offset(0, panel + 1),
                    plan_.panels.offset(0, 1), kPlanes * inputs * tiles_in(block_.count, width));
    for (int64_t first = 0; first < inputs; first += plan_.slab_steps) {
      const int64_t steps = min(plan_.slab_steps, inputs - first);
      for (int plane = 0; plane < kPlanes; ++plane) {
        if (plane % kPlanesAtOnce == 0) {
          with_planes_from(plane, [&]<int kPair>() {
            transform_filters<kDtype, kPair>(c_.filter,
                                             {plan_.panels, c_.packed, panel * plan_.panels.width},
                                             {first, steps}, width, floats_, float_plane_);
          });
        }
        multiply_strip({inputs_ + plane * input_plane_ + first, plan_.row_bytes, block_.count,
                        steps, floats_ + plane % kPlanesAtOnce * float_plane_, width, false,
                        sums_ + plane * width, kPlanes * width, first > 0},
                       prefetch);
      }
    }
  }

  void multiply_scaled(int64_t panel) const {
    const ScaledPanels& layout = plan_.scaled_panels;
    const int64_t width = plan_.panels.width_of(panel), tiles = tiles_in(block_.count, width);
    for (int64_t block = 0; block < layout.blocks.count; ++block) {
      const auto [first, count] = layout.blocks[block];
      const int64_t steps = ceil_div(count, 2), bytes = layout.block_bytes(panel, block);
      for (int64_t plane = 0, at = layout.offset(panel, block); plane < kPlanes;
           ++plane, at += bytes) {
        Prefetch prefetch =
            prefetch_of(c_.scaled, layout.weight_bytes, at + bytes, bytes, steps * tiles);
        multiply_strip({inputs_ + plane * input_plane_ + first / 2, plan_.row_bytes, block_.count,
                        steps, static_cast<const char*>(c_.scaled) + at, width, false,
                        sums_ + plane * width, kPlanes * width, block > 0, scales_of(block, plane)},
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
    const int64_t step = plan_.cells.dx;
    Region regions[kOutputs];
    int64_t rows = 0;
    for (; rows < kOutputs; ++rows) {
      const Corner own = plan_.cells.moved(at, rows, 0);
      if (own.y >= c_.height.output || own.x >= c_.width.output) break;
      const int64_t left = c_.width.output - own.x;
      regions[rows] = {(at.image * c_.height.output + own.y) * c_.width.output + own.x, column,
                       min(plan_.cells.is_line ? 3 : cells.count * kOutputs,
                           step > 1 ? ceil_div(left, step) : left),
                       min(width, c_.filter.outputs - column)};
      if (step == 1) prefetch_region(epilogue_, regions[rows]);
    }

    for (int64_t cell = 0; cell < cells.count; ++cell) {
      float* outputs = outputs_ + cell * kOutputs * width;
      Vec levels[kMaxVectors];
      if (transform_sums(sums_ + (cells.first + cell) * kPlanes * width, width, outputs, row_floats,
                         levels)) {
        mend_cell(plan_.cells.moved(at, 0, cell * kOutputs), panel, outputs, row_floats, levels);
      }
    }
    for (int64_t y = 0; y < rows; ++y) {
      const Region& r = regions[y];
      step == 1 ? finish_(epilogue_, outputs_ + y * row_floats, width, r)
                : finish_(every_nth_row(epilogue_, r.row, step), outputs_ + y * row_floats, width,
                          {0, r.column, r.rows, r.columns});
    }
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
      doubtful |= least < doubtful_output_ * level;
    }
    poison_ += all_levels * 0.f;
    const Vec floor =
        smallest({smallest(sizes[0]), smallest(sizes[1]), smallest(sizes[2]), smallest(sizes[3])});
    return any_lane(doubtful) || sum_lanes(floor - kDoubtfulPixel * all_levels) < 0;
  }

  void mend_cell(Corner at, int64_t panel, float* outputs, int64_t row_floats, const Vec* levels) {
    const int64_t width = plan_.panels.width_of(panel);
    for (int64_t y = 0; y < kOutputs; ++y) {
      for (int64_t x = 0; x < kOutputs - plan_.cells.is_line; ++x) {
        const Corner own = plan_.cells.moved(at, y, x);
        if (own.y >= c_.height.output || own.x >= c_.width.output) break;
        float* pixel = outputs + y * row_floats + x * width;
        Vec margin = {};
        int doubtful = 0;
        for (int64_t v = 0; v < width / kLanes; ++v) {
          const Vec size = absolute(load(pixel + v * kLanes));
          margin += size - kDoubtfulPixel * levels[v];
          doubtful |= any_lane(size < doubtful_output_ * levels[v]) << v;
        }
        if (sum_lanes(margin) < 0) doubtful = ~0;
        if (doubtful) mend(own, panel, doubtful, pixel);
      }
    }
  }

  // `vectors` has a bit for each one to mend.
  void mend(Corner at, int64_t panel, int vectors, float* pixel) {
    const int64_t width = plan_.panels.width_of(panel);
    const int64_t inputs = c_.filter.inputs, taps = c_.filter.taps, steps = taps * inputs;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const LayerInput input(c_, plan_.cells, at, tap / 9, zeros_);
      convert(window_ + tap * inputs, Dtype::f32, input(tap % 9 / 3, tap % 3), c_.input_dtype,
              inputs, c_.filter.compute);
    }
    Ints filled = {};
    for (int64_t i = 0; i < steps; i += kLanes)
      filled |= load(window_ + i, Dtype::f32, steps - i) != 0.f;
    if (!any_lane(filled)) return (void)__builtin_memset(pixel, 0, width * sizeof(float));

    ++mended_;
    with_dtype(c_.filter.compute, [&](auto dtype) {
      const PackedVector<decltype(dtype)::kDtype> weights(plan_.panels, c_.packed,
                                                          panel * plan_.panels.width);
      for (int64_t j = 0; j < width; j += kLanes) {
        if (!(vectors >> j / kLanes & 1)) continue;
        Vec sums[9] = {};  // one for each tap, to hide the latency of FMA
        for (int64_t first = 0; first < taps; first += 9) {
          for (int64_t i = 0; i < inputs; ++i) {
            INTEL_EXT_UNROLL
            for (int tap = 0; tap < 9; ++tap) {
              if (first + tap < taps)
                sums[tap] += window_[(first + tap) * inputs + i] * weights(first + tap, i, j);
            }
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
  int64_t& allowance_;
  const int64_t most_cells_;
  const float doubtful_output_;
  int64_t input_plane_;
  int64_t float_plane_;
  float* inputs_;  // [plane][cell][step]
  float* scales_;  // [block of channels][plane][cell]
  // Filters as [plane][step][output channel]; or, for integers, a cell's input before it is scaled.
  float* floats_;
  float* sums_;     // [cell][plane][output channel]
  float* outputs_;  // [row][column][output channel]
  char* zeros_;
  float* window_;  // [tap][channel]
  int64_t mended_ = 0;
  Span block_ = {-1, 0};
  Vec poison_ = {};  // zero times every sum
};

}  // namespace

bool winograd_convolution(const Convolution& c, Method method, const Epilogue& epilogue,
                          const Threads& threads) {
  const Plan plan(c, method, threads);
  int64_t allowance =
      c.batch * c.height.output * c.width.output * plan.panels.count / kPixelsPerMend;
  return parallel_while(threads, plan.workers, plan.blocks.count * plan.panels.count,
                        [&] { return Worker(c, plan, epilogue, allowance); });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
