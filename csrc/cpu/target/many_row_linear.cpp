// A linear layer on its stock [outputs, inputs] weight, read in place.
//
// The tile's roles are swapped: weight rows are broadcast, and the activations, transposed, form
// the panels. Sums so come out transposed, and are turned back a strip at a time for the epilogue.

#include "cpu/target/copy.h"
#include "cpu/target/drivers.h"
#include "cpu/target/epilogue.h"
#include "cpu/target/tile.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// Outputs in a task: a multiple of both tile heights and of every vector width.
constexpr int64_t kStrip = 48;
constexpr int64_t kMostRows = 256;
// Weight rows that pass over all panels together: whole tiles, for all but the narrowest panels.
constexpr int64_t kBand = kRegisters == 32 ? 24 : 12;

struct Plan {
  Plan(const Linear& l, const Threads& threads)
      : dtype(operand_dtype(l.compute)),
        steps(steps_for(l.inputs, l.compute)),
        step_elements(kStepBytes / size_of(dtype)),
        strips(ceil_div(l.outputs, kStrip)),
        stage_weights(l.weight.dtype != dtype || l.compute != dtype || l.inputs % step_elements) {
    workers = workers_for(threads, double(l.outputs) * steps * (ceil_div(l.rows, kLanes) + 1));
    // A block's panels should fill half of L2 at most. 64 rows are the fewest that keep the
    // weights' traffic near one byte a cycle; if those overflow, the sum is cut into slabs.
    // Workers with blocks of their own do not transpose the same rows twice.
    const int64_t budget = l2_bytes() / 2 / kStepBytes;
    const int64_t most =
        clamp(min(budget / steps, ceil_div(l.rows, workers)) / 64 * 64, 64, kMostRows);
    block_rows = even_piece(ceil_div(l.rows, kLanes), most / kLanes) * kLanes;
    width = panel_width(block_rows);
    slab_steps = even_piece(steps, min(budget / block_rows, 4096));
  }

  Dtype dtype;
  int64_t steps;
  int64_t step_elements;
  int64_t strips;
  bool stage_weights;  // they need converting, or a zero to complete their last pair
  int workers;
  int64_t block_rows;
  int64_t width;
  int64_t slab_steps;
};

class Worker {
 public:
  Worker(const Linear& linear, const Plan& plan, const Epilogue& epilogue)
      : l_(linear), plan_(plan), epilogue_(epilogue), finish_(finish_for(epilogue)) {
    const int64_t panel_floats = plan.block_rows * plan.steps;
    const int64_t sum_floats = kStrip * plan.block_rows;
    const int64_t staged_floats = max(kLanes, kBand) * staged_stride();
    panels_ = reinterpret_cast<float*>(
        scratch((panel_floats + sum_floats + kStrip * kLanes + staged_floats) * sizeof(float)));
    sums_ = panels_ + panel_floats;
    turned_ = sums_ + sum_floats;
    staged_ = turned_ + kStrip * kLanes;
  }

  void run(int64_t task) {
    enter_block(task / plan_.strips * plan_.block_rows);
    const int64_t first = task % plan_.strips * kStrip;
    const int64_t outputs = min(kStrip, l_.outputs - first);
    for (int64_t step = 0; step < plan_.steps; step += plan_.slab_steps) {
      for (int64_t i = 0; i < outputs; i += kBand) {
        // Each band fetches its share of the rows that the epilogue will touch.
        const int64_t from = rows_ * i / outputs, until = rows_ * min(outputs, i + kBand) / outputs;
        prefetch_region(epilogue_, {first_row_ + from, first, until - from, outputs});
        multiply(first + i, min(kBand, outputs - i), step, sums_ + i * plan_.block_rows);
      }
    }
    for (int64_t row = 0; row < rows_; row += kLanes) {
      transpose_rows({turned_, Dtype::f32, kStrip}, {sums_ + row, Dtype::f32, plan_.block_rows},
                     outputs, kLanes);
      finish_(epilogue_, turned_, kStrip,
              {first_row_ + row, first, min(kLanes, rows_ - row), outputs});
    }
  }

 private:
  // The extra line keeps staged rows in different cache sets.
  int64_t staged_stride() const { return round_up(plan_.slab_steps, 16) + 16; }
  int64_t width_at(int64_t row) const { return min(plan_.width, round_up(rows_, kLanes) - row); }

  // One slab of `count` rows of `from`, in the tile's dtype, with strides in steps.
  Rows stage(const Rows& from, int64_t row, int64_t count, int64_t step, int64_t steps) const {
    const int64_t column = step * plan_.step_elements;
    const int64_t columns = min(steps * plan_.step_elements, l_.inputs - column);
    for (int64_t i = 0; i < count; ++i) staged_[i * staged_stride() + steps - 1] = 0;
    convert_rows({staged_, plan_.dtype, staged_stride() * plan_.step_elements},
                 {element(from, row, column), from.dtype, from.stride}, count, columns, l_.compute);
    return {staged_, Dtype::f32, staged_stride()};
  }

  // Transposes the block's activations into [panel][step][row].
  void enter_block(int64_t first_row) {
    if (first_row == first_row_) return;
    first_row_ = first_row;
    rows_ = min(plan_.block_rows, l_.rows - first_row);
    band_tiles_ = 0;
    for (int64_t row = 0; row < rows_; row += plan_.width)
      band_tiles_ += tiles_in(kBand, width_at(row));
    for (int64_t row = 0; row < rows_; row += kLanes) {
      const int64_t panel_row = row / plan_.width * plan_.width;
      const int64_t width = width_at(panel_row);
      const int64_t count = min(kLanes, rows_ - row);
      for (int64_t step = 0; step < plan_.steps; step += plan_.slab_steps) {
        const int64_t steps = min(plan_.slab_steps, plan_.steps - step);
        Rows from = {element(l_.input, first_row + row, step), Dtype::f32, l_.input.stride};
        if (l_.compute != Dtype::f32 || l_.input.dtype != Dtype::f32 || count < kLanes) {
          from = stage(l_.input, first_row + row, count, step, steps);
          // Stale lanes could hold denormals, which are slow.
          __builtin_memset(staged_ + count * from.stride, 0,
                           (kLanes - count) * from.stride * sizeof(float));
        }
        float* to = panels_ + panel_row * plan_.steps + step * width + (row - panel_row);
        transpose_rows({to, Dtype::f32, width}, from, kLanes, steps);
      }
    }
  }

  // One slab of `height` outputs, for every row of the block.
  void multiply(int64_t output, int64_t height, int64_t step, float* sums) const {
    const int64_t steps = min(plan_.slab_steps, plan_.steps - step);
    Rows weights = {element(l_.weight, output, step * plan_.step_elements), l_.weight.dtype,
                    l_.weight.stride};
    // Meanwhile the next band is fetched; with several slabs, this one's share of the next strip.
    const int64_t row_bytes = weights.stride * size_of(weights.dtype);
    const int64_t band_bytes = height * row_bytes;
    const int64_t lead =
        steps == plan_.steps ? band_bytes : kStrip * row_bytes + band_bytes * step / plan_.steps;
    const int64_t all_bytes = (l_.outputs - 1) * row_bytes + l_.inputs * size_of(weights.dtype);
    Prefetch prefetch = prefetch_of(l_.weight.data, all_bytes, output * row_bytes + lead,
                                    band_bytes * steps / plan_.steps, steps * band_tiles_);
    if (plan_.stage_weights) weights = stage(l_.weight, output, height, step, steps);

    for (int64_t row = 0; row < rows_; row += plan_.width) {
      const int64_t width = width_at(row);
      multiply_strip({weights.data, weights.stride * size_of(weights.dtype), height, steps,
                      panels_ + row * plan_.steps + step * width, width, uses_pairs(l_.compute),
                      sums + row, plan_.block_rows, step > 0},
                     prefetch);
    }
  }

  const Linear& l_;
  const Plan& plan_;
  const Epilogue& epilogue_;
  const Finish finish_;
  float* panels_;
  float* sums_;    // [output][row]
  float* turned_;  // [row][output]
  float* staged_;
  int64_t first_row_ = -1;
  int64_t rows_ = 0;
  int64_t band_tiles_ = 0;
};

}  // namespace

void many_row_linear(const Linear& l, const Epilogue& epilogue, const Threads& threads) {
  const Plan plan(l, threads);
  parallel(threads, plan.workers, ceil_div(l.rows, plan.block_rows) * plan.strips,
           [&](Tasks& tasks) {
             Worker worker(l, plan, epilogue);
             for (int64_t task; (task = tasks.next()) >= 0;) worker.run(task);
           });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
