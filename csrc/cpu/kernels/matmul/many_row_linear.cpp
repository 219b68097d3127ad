// A linear layer on its stock [outputs, inputs] weight, read in place.
//
// The tile's roles are swapped: weight rows are broadcast, and the activations, transposed, form
// the panels. Sums so come out transposed, and are turned back a strip at a time for the epilogue.
// As integers, each band of weights is scaled as it is needed.

#include "cpu/kernels/drivers.h"
#include "cpu/kernels/isa/copy.h"
#include "cpu/kernels/matmul/epilogue.h"
#include "cpu/kernels/matmul/scaled_linear.h"
#include "cpu/kernels/matmul/strips.h"
#include "cpu/library_tile.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// Outputs in a task: a multiple of every tile's height and of every vector width.
constexpr int64_t kStrip = 48;
constexpr int64_t kNarrowStrip = 16;  // where some workers would have none
constexpr int64_t kMostRows = 256;
// Weight rows that pass over all panels together: whole tiles, for all but the narrowest panels.
constexpr int64_t kBand = kRegisters == 32 ? 24 : 12;

struct Plan {
  Plan(const Stage& stage, const Linear& l, const Threads& threads)
      : scaled(l.method == Method::int16),
        blocks(l.inputs, l.compute),
        dtype(operand_dtype(l.compute)),
        step_elements(scaled ? 2 : kStepBytes / size_of(dtype)),
        steps(ceil_div(l.inputs, step_elements)),
        strips(stage, kStrip),
        band(!scaled && library_tile(uses_pairs(l.compute) ? Operands::bf16 : Operands::f32)
                 ? kStrip
                 : kBand),
        stage_weights(l.weight.dtype != dtype || l.compute != dtype || l.inputs % step_elements) {
    workers = workers_for(threads, double(strips.outputs) * steps * (ceil_div(l.rows, kLanes) + 1));
    // A block's panels should fill half of L2 at most. 64 rows are the fewest that keep the
    // weights' traffic near one byte a cycle; if those overflow, the sum is cut into slabs.
    // Workers with blocks of their own do not transpose the same rows twice, but each converts all
    // the weights. That is dear enough for larger blocks too.
    const bool converts = scaled || stage_weights;
    const int64_t budget = l2_bytes() * (converts ? 3 : 2) / 4 / kStepBytes;
    const int64_t share =
        converts && strips.outputs > 2 * l.rows ? l.rows + 63 : ceil_div(l.rows, workers);
    const int64_t most = clamp(min(budget / steps, share) / 64 * 64, 64, kMostRows);
    block_rows = even_piece(ceil_div(l.rows, kLanes), most / kLanes) * kLanes;
    slab_steps = scaled ? blocks.length / 2 : even_piece(steps, min(budget / block_rows, 4096));
    panel_steps = steps + scaled * blocks.count;
    if (strips.count * ceil_div(l.rows, block_rows) < workers) strips.cut(kNarrowStrip);
  }

  bool scaled;
  Blocks blocks;
  Dtype dtype;
  int64_t step_elements;
  int64_t steps;
  Strips<Linear> strips;
  int64_t band;        // a library's tiles have 16 rows
  bool stage_weights;  // they need converting, or a zero to complete their last pair
  int workers;
  int64_t block_rows;
  int64_t slab_steps;
  int64_t panel_steps;  // with those of scales
};

class Worker {
 public:
  Worker(const Stage& stage, const Plan& plan)
      : stage_(stage), l_(stage.layers[0]), plan_(plan), check_(l_) {
    carve_scratch([&](const auto& take) {
      take(panels_, plan.block_rows * plan.panel_steps * sizeof(float));
      take(sums_, kStrip * plan.block_rows * sizeof(float));
      take(turned_, kStrip * kLanes * sizeof(float));
      take(staged_, max(kLanes, plan.band) * staged_stride() * sizeof(float));
      take(floats_, plan.scaled * 2 * kLanes * (plan.blocks.length + 16) * sizeof(float));
      take(weight_squares_, plan.scaled * plan.blocks.count * sizeof(double));
    });
  }

  bool run(int64_t task) {
    const Strips<Linear>& strips = plan_.strips;
    return enter_block(task / strips.count * plan_.block_rows) &&
           strips.visit(task % strips.count, [&](int64_t layer, Span strip) {
             return run_strip(stage_.layers[layer], stage_.epilogues[layer], strip);
           });
  }

 private:
  bool run_strip(const Linear& layer, const Epilogue& epilogue, Span strip) {
    const auto [first, outputs] = strip;
    const Finish finish = finish_for(epilogue);
    // Integers' slabs are cut for precision and not for the cache, so a band takes them all.
    const int64_t slabs = ceil_div(plan_.steps, plan_.slab_steps),
                  at_once = plan_.scaled ? slabs : 1;
    if (plan_.scaled) __builtin_memset(weight_squares_, 0, slabs * sizeof(double));
    for (int64_t slab = 0; slab < slabs; slab += at_once) {
      for (int64_t i = 0; i < outputs; i += plan_.band) {
        // Each band fetches its share of the rows that the epilogue will touch.
        const int64_t from = rows_ * i / outputs,
                      until = rows_ * min(outputs, i + plan_.band) / outputs;
        if (slab == 0) prefetch_region(epilogue, {first_row_ + from, first, until - from, outputs});
        for (int64_t next = slab; next < slab + at_once; ++next) {
          if (!multiply(layer, first + i, min(plan_.band, outputs - i), next,
                        sums_ + i * plan_.block_rows))
            return false;
        }
      }
    }
    for (int64_t row = 0; row < rows_; row += kLanes) {
      const Region region = {first_row_ + row, first, min(kLanes, rows_ - row), outputs};
      const Rows sums = {sums_ + row, Dtype::f32, plan_.block_rows};
      transpose_rows({turned_, Dtype::f32, kStrip}, sums, outputs, kLanes);
      if (plan_.scaled) {
        const Rows scales = {lanes_at(row, 0), Dtype::f32, lanes_at(row, 1) - lanes_at(row, 0)};
        if (!check_.mend(region, drowned_[row / kLanes], sums, scales, weight_squares_,
                         {turned_, Dtype::f32, kStrip}))
          return false;
      }
      finish(epilogue, turned_, kStrip, region);
    }
    return true;
  }

  // The extra line keeps staged rows in different cache sets.
  int64_t staged_stride() const { return round_up(plan_.slab_steps, 16) + 16; }

  // In rows. They are even, since a panel of one vector would load an operand for each product.
  Span panel(int64_t index) const {
    return {cut_[index].first * kLanes, cut_[index].count * kLanes};
  }
  Span panel_of(int64_t row) const {
    int64_t index = cut_.count - 1;
    while (panel(index).first > row) --index;
    return panel(index);
  }

  // One slab of `count` rows of `from`, in the tile's dtype, with strides in steps.
  Rows stage(const Rows& from, int64_t row, int64_t count, int64_t step, int64_t steps) const {
    const int64_t column = step * plan_.step_elements;
    const int64_t columns = min(steps * plan_.step_elements, l_.inputs - column);
    for (int64_t i = 0; i < count; ++i) staged_[i * staged_stride() + steps - 1] = 0;
    convert_rows({staged_, plan_.dtype, staged_stride() * plan_.step_elements},
                 {element(from, row, column), from.dtype, from.stride}, count, columns, l_.compute);
    return {staged_, Dtype::f32, staged_stride()};
  }

  // Where a slab of one vector of the block's rows starts.
  float* lanes_at(int64_t row, int64_t slab) const {
    const auto [panel_row, width] = panel_of(row);
    return panels_ + panel_row * plan_.panel_steps + (row - panel_row) +
           slab * (plan_.slab_steps + plan_.scaled) * width;
  }

  // Transposes the block's activations into [panel][step][row].
  bool enter_block(int64_t first_row) {
    if (first_row == first_row_) return true;
    first_row_ = first_row;
    rows_ = min(plan_.block_rows, l_.rows - first_row);
    band_tiles_ = 0;
    cut_ = Pieces(ceil_div(rows_, kLanes), kBestVectors);
    for (int64_t i = 0; i < cut_.count; ++i) band_tiles_ += tiles_in(plan_.band, panel(i).count);
    for (int64_t row = 0; row < rows_; row += kLanes) {
      const int64_t width = panel_of(row).count;
      const int64_t count = min(kLanes, rows_ - row);
      drowned_[row / kLanes] = Ints{};
      for (int64_t step = 0, slab = 0; step < plan_.steps; step += plan_.slab_steps, ++slab) {
        if (plan_.scaled) {
          if (!scale_inputs(l_, {first_row + row, count}, plan_.blocks[slab], floats_,
                            lanes_at(row, slab), width, drowned_[row / kLanes])) {
            return false;
          }
          continue;
        }
        const int64_t steps = min(plan_.slab_steps, plan_.steps - step);
        Rows from = {element(l_.input, first_row + row, step), Dtype::f32, l_.input.stride};
        if (l_.compute != Dtype::f32 || l_.input.dtype != Dtype::f32 || count < kLanes) {
          from = stage(l_.input, first_row + row, count, step, steps);
          // Stale lanes could hold denormals, which are slow.
          __builtin_memset(staged_ + count * from.stride, 0,
                           (kLanes - count) * from.stride * sizeof(float));
        }
        transpose_rows({lanes_at(row, slab), Dtype::f32, width}, from, kLanes, steps);
      }
    }
    return true;
  }

  // One slab of `height` outputs, for every row of the block.
  bool multiply(const Linear& layer, int64_t output, int64_t height, int64_t slab,
                float* sums) const {
    const int64_t step = slab * plan_.slab_steps, steps = min(plan_.slab_steps, plan_.steps - step);
    Rows weights = {element(layer.weight, output, step * plan_.step_elements), layer.weight.dtype,
                    layer.weight.stride};
    // Meanwhile the next band is fetched; with several slabs, this one's share of the next strip.
    const int64_t row_bytes = weights.stride * size_of(weights.dtype);
    const int64_t band_bytes = height * row_bytes;
    const int64_t lead = (steps == plan_.steps || plan_.scaled ? band_bytes : kStrip * row_bytes) +
                         band_bytes * step / plan_.steps;
    const int64_t all_bytes = (layer.outputs - 1) * row_bytes + l_.inputs * size_of(weights.dtype);
    Prefetch prefetch = prefetch_of(layer.weight.data, all_bytes, output * row_bytes + lead,
                                    band_bytes * steps / plan_.steps, steps * band_tiles_);
    float scales[kStrip];
    if (plan_.scaled) {
      const ScaledRows to = {reinterpret_cast<char*>(staged_), staged_stride() * kStepBytes,
                             scales};
      if (!scale_band(layer, {output, height}, plan_.blocks[slab], to)) return false;
      for (int64_t i = 0; i < height; ++i) weight_squares_[slab] += double(scales[i]) * scales[i];
      weights = {staged_, Dtype::f32, staged_stride()};
    } else if (plan_.stage_weights) {
      weights = stage(layer.weight, output, height, step, steps);
    }

    for (int64_t i = 0; i < cut_.count; ++i) {
      const auto [row, width] = panel(i);
      multiply_strip(
          {weights.data, weights.stride * size_of(weights.dtype), height, steps,
           panels_ + row * plan_.panel_steps + slab * (plan_.slab_steps + plan_.scaled) * width,
           width, uses_pairs(l_.compute), sums + row, plan_.block_rows, step > 0,
           plan_.scaled ? scales : nullptr},
          prefetch);
    }
    return true;
  }

  const Stage& stage_;
  const Linear& l_;  // the first, for what they share
  const Plan& plan_;
  const SumCheck check_;
  float* panels_;
  float* sums_;    // [output][row]
  float* turned_;  // [row][output]
  float* staged_;
  float* floats_;
  double* weight_squares_;  // of the strip's scales, in each slab
  Ints drowned_[kMostRows / kLanes];
  int64_t first_row_ = -1;
  int64_t rows_ = 0;
  Pieces cut_;  // of the block's vectors of rows into panels
  int64_t band_tiles_ = 0;
};

}  // namespace

bool many_row_linear(const Stage& stage, const Threads& threads) {
  const Linear& l = stage.layers[0];
  const Plan plan(stage, l, threads);
  return parallel_while(threads, plan.workers,
                        ceil_div(l.rows, plan.block_rows) * plan.strips.count,
                        [&] { return Worker(stage, plan); });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
