// Batched products of two matrices that are both used once, in any mix of layouts.
//
// A task is one block of the result. A slab at a time, it stages its part of the left operand, and
// then passes it over each panel of the right one.

#include "cpu/target/drivers.h"
#include "cpu/target/epilogue.h"
#include "cpu/target/operands.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// With AVX2, a slab of one panel then stays in L1.
constexpr int64_t kSlabSteps = 256;

struct Plan {
  Plan(const Product& p, const Threads& threads)
      : width(panel_width(p.columns)),
        step_elements(uses_pairs(p.dtype) ? 2 : 1),
        slab_steps(even_piece(steps_for(p.inner, p.dtype), kSlabSteps)) {
    workers = workers_for(
        threads, double(p.batch) * (p.rows + 8) * (p.inner + 8) * ceil_div(p.columns, kLanes));
    // The staged rows stay in L2. Staging costs about 8 FMAs a vector, so a block of 200 by 400
    // spends 6% on it.
    rows = even_piece(p.rows, clamp(l2_bytes() / 2 / (kSlabSteps * 4), 192, 384));
    int64_t panels = even_piece(ceil_div(p.columns, width), 384 / width);
    for (;;) {
      columns = panels * width;
      down = ceil_div(p.rows, rows);
      across = ceil_div(p.columns, columns);
      const int64_t tasks = p.batch * down * across;
      if (tasks % workers == 0 || tasks >= 4 * workers) break;
      if (panels > 1 && columns >= rows) {
        panels = ceil_div(panels, 2);
      } else if (rows > 4 * kMaxRows) {
        rows = ceil_div(rows, 2);
      } else {
        break;
      }
    }
  }

  int64_t width;
  int64_t step_elements;
  int64_t slab_steps;
  int workers;
  int64_t rows, columns;  // of a block
  int64_t down, across;   // blocks
};

void run_task(const Product& p, const Plan& plan, const Epilogue& epilogue, int64_t task) {
  const int64_t matrix = task / (plan.down * plan.across);
  const int64_t row = task / plan.across % plan.down * plan.rows;
  const int64_t column = task % plan.across * plan.columns;
  const int64_t rows = min(plan.rows, p.rows - row);
  const int64_t columns = min(plan.columns, p.columns - column);
  const int64_t stride = staged_stride(plan.slab_steps);
  const int64_t slab = plan.slab_steps * plan.step_elements;
  float *staged, *panel, *sums;
  carve_scratch([&](const auto& take) {
    take(staged, plan.rows * stride * kStepBytes);
    take(panel, plan.slab_steps * plan.width * kStepBytes);
    take(sums, plan.rows * plan.columns * sizeof(float));
  });

  const Finish finish = finish_for(epilogue);
  const Matrices &a = p.left, &b = p.right;
  for (int64_t k = 0; k < p.inner; k += slab) {
    const int64_t length = min(slab, p.inner - k);
    const int64_t steps = steps_for(length, p.dtype);
    stage_rows({element(a.data, p.dtype,
                        matrix * a.batch_stride + row * a.row_stride + k * a.column_stride),
                p.dtype, rows, length, a.row_stride, a.column_stride},
               staged, stride);
    for (int64_t j = 0; j < columns; j += plan.width) {
      const int64_t count = min(plan.width, columns - j);
      const int64_t width = round_up(count, kLanes);
      const char* from =
          element(b.data, p.dtype,
                  matrix * b.batch_stride + k * b.row_stride + (column + j) * b.column_stride);
      stage_panel({from, p.dtype, count, length, b.column_stride, b.row_stride}, panel, width);
      // The parts share out the prefetching of the next panel.
      const int64_t line_bytes =
          (b.row_stride == 1 ? b.column_stride : b.row_stride) * size_of(p.dtype);
      const uintptr_t next =
          reinterpret_cast<uintptr_t>(from) + plan.width * b.column_stride * size_of(p.dtype);
      const int64_t lines = b.row_stride == 1 ? plan.width : length;
      const int64_t bytes = (b.row_stride == 1 ? length : plan.width) * size_of(p.dtype);
      // A slab that is the whole sum needs no sums kept for the next.
      float* to = length == p.inner ? sums : sums + j * rows;
      const int64_t parts = ceil_div(rows, kWholeTiles);
      for (int64_t part = 0; part < parts; ++part) {
        for (int64_t i = lines * part / parts; i < lines * (part + 1) / parts; ++i) {
          for (int64_t at = 0; at < bytes; at += kCacheLine) {
            __builtin_prefetch(reinterpret_cast<const void*>(next + i * line_bytes + at), 0, 2);
          }
        }
        const int64_t first = part * kWholeTiles, height = min(kWholeTiles, rows - first);
        const Region region = {matrix * p.rows + row + first, column + j, height, count};
        const bool last = k + length == p.inner;
        if (last) prefetch_region(epilogue, region);
        multiply_strip({staged + first * stride, stride * kStepBytes, height, steps, panel, width,
                        uses_pairs(p.dtype), to + first * width, width, k > 0});
        if (last) finish(epilogue, to + first * width, width, region);
      }
    }
  }
}

}  // namespace

void product(const Product& p, const Epilogue& epilogue, const Threads& threads) {
  const Plan plan(p, threads);
  parallel(threads, plan.workers, p.batch * plan.down * plan.across, [&](Tasks& tasks) {
    for (int64_t task; (task = tasks.next()) >= 0;) run_task(p, plan, epilogue, task);
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
