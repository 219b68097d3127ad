// Batched products of two matrices that are both used once, in any mix of layouts.
//
// A task is one block of the result. A slab at a time, it stages its parts of both operands,
// reading each in the order in which it lies. Then as many panels as fit in L2 stay there while the
// bands of rows pass over them.

#include "cpu/kernels/conv/windows.h"
#include "cpu/kernels/matmul/epilogue.h"
#include "cpu/kernels/matmul/scaled.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

constexpr int64_t kSlabSteps = 384;
// Staging a vector costs about 12 FMAs, so a block of this side spends 5% on it, and takes 3 MB.
constexpr int64_t kLargestSide = 528;
// Staging reads this many steps side by side, and prefetches the next as many.
constexpr int64_t kStepsAtOnce = 8;
// Rows that are staged side by side: whole tiles, and whole vectors.
constexpr int64_t kBand = kLanes == 16 ? 2 * kWholeTiles : kWholeTiles;
constexpr int64_t kPixelsAtOnce = 64;

struct Plan {
  Plan(const Product& p, const Threads& threads)
      : width(panel_width(p.columns)),
        step_elements(uses_pairs(p.dtype) ? 2 : 1),
        slab_steps(even_piece(steps_for(p.inner, p.dtype), kSlabSteps)) {
    workers = workers_for(
        threads, double(p.batch) * (p.rows + 8) * (p.inner + 8) * ceil_div(p.columns, kLanes));
    down = ceil_div(p.rows, kLargestSide);
    across = ceil_div(p.columns, kLargestSide);
    for (int64_t cuts_down = down, cuts_across = across;;) {
      rows = round_up(ceil_div(p.rows, cuts_down), kMaxRows);
      columns = round_up(ceil_div(p.columns, cuts_across), kLanes);
      down = ceil_div(p.rows, rows);
      across = ceil_div(p.columns, columns);
      const int64_t tasks = p.batch * down * across;
      if (tasks >= 6 * workers || tasks % workers == 0) break;
      if (columns > width && columns >= rows) {
        ++cuts_across;
      } else if (rows > 4 * kMaxRows) {
        ++cuts_down;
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

class Worker {
 public:
  Worker(const Product& p, const Plan& plan, const Epilogue& epilogue)
      : p_(p),
        plan_(plan),
        epilogue_(epilogue),
        finish_(finish_for(epilogue)),
        side_by_side_(p.left.column_stride != 1),
        row_floats_(staged_stride(plan.slab_steps)),
        panel_floats_((plan.slab_steps + 1) * plan.width) {
    const int64_t rows = round_up(plan.rows, kBand), panels = ceil_div(plan.columns, plan.width);
    const int64_t slab = plan.slab_steps * plan.step_elements;
    carve_scratch([&](const auto& take) {
      take(rows_, rows * row_floats_ * kStepBytes);
      take(panels_, panels * panel_floats_ * kStepBytes);
      take(sums_, (p.inner > slab ? rows * panels : kBand) * plan.width * sizeof(float));
      take(corners_, p.windows ? slab * sizeof(Corner) : 0);
      take(gathered_, p.windows ? (kPixelsAtOnce + 1) * plan.width * sizeof(float) : 0);
    });
  }

  void run(int64_t task) {
    matrix_ = task / (plan_.down * plan_.across);
    const int64_t row = task / plan_.across % plan_.down * plan_.rows;
    const int64_t column = task % plan_.across * plan_.columns;
    block_ = {row, column, min(plan_.rows, p_.rows - row), min(plan_.columns, p_.columns - column)};
    const int64_t inner = p_.inner - (matrix_ + 1 == p_.batch ? p_.shortfall : 0);
    const int64_t slab = plan_.slab_steps * plan_.step_elements;
    const Pieces held(ceil_div(block_.columns, plan_.width),
                      max(1, l2_bytes() / 2 / (panel_floats_ * kStepBytes)));
    is_scaled_ = p_.method == Method::int16;
    for (int64_t k = 0; k < inner; k += slab) {
      const int64_t length = min(slab, inner - k);
      stage({k, length});
      if (is_scaled_ && !(is_scaled_ = scale(length))) stage({k, length});
      const int64_t steps = is_scaled_ ? ceil_div(length, 2) : steps_for(length, p_.dtype);
      for (int64_t i = 0; i < held.count; ++i)
        multiply_held(held[i], steps, k == 0, k + length == inner);
    }
  }

 private:
  void stage(Span slab) const {
    stage_left(slab);
    stage_right(slab);
  }

  // Turns the staged floats into integers, unless a line is drowned or not finite.
  bool scale(int64_t length) const {
    const auto scale_all = [&](float* lines, int64_t count, int64_t stride, float norm) {
      for (float* at = lines; at < lines + count; at += kLanes) {
        if (any_lane(scale_lanes(at, stride, length, at, stride, norm)) || !are_ordinary(load(at)))
          return false;
      }
      return true;
    };
    for (int64_t i = 0; i < block_.rows; i += kBand) {
      if (!scale_all(rows_ + i * row_floats_, min(kBand, block_.rows - i), kBand, kRowNorm))
        return false;
    }
    for (int64_t j = 0; j < block_.columns; j += plan_.width) {
      const int64_t width = round_up(min(plan_.width, block_.columns - j), kLanes);
      if (!scale_all(panels_ + j / plan_.width * panel_floats_, width, width, kLaneNorm))
        return false;
    }
    return true;
  }

  // Writes [panel][step][line], for lines that lie side by side, a few steps of all at a time.
  void stage_side_by_side(const Lines& l, float* to, int64_t width, int64_t panel_floats,
                          bool last_is_narrow) const {
    const int64_t at_once = kStepsAtOnce * plan_.step_elements;
    for (int64_t k = 0; k < l.length; k += at_once) {
      for (int64_t line = 0; line < l.count; line += width) {
        const int64_t count = min(width, l.count - line);
        for (int64_t i = k + at_once; i < min(l.length, k + 2 * at_once); ++i) {
          const char* ahead = element(l.data, l.dtype, i * l.element_stride + line);
          for (int64_t at = 0; at < count * size_of(l.dtype); at += kCacheLine)
            __builtin_prefetch(ahead + at, 0, 2);
        }
        const int64_t own = last_is_narrow ? round_up(count, kLanes) : width;
        stage_panel({element(l.data, l.dtype, k * l.element_stride + line), l.dtype, count,
                     min(at_once, l.length - k), 1, l.element_stride},
                    to + line / width * panel_floats + k / plan_.step_elements * own, own);
      }
    }
  }

  void stage_left(Span slab) const {
    const Matrices& a = p_.left;
    const int64_t start =
        matrix_ * a.batch_stride + block_.row * a.row_stride + slab.first * a.column_stride;
    const Lines lines = {element(a.data, p_.dtype, start),
                         p_.dtype,
                         block_.rows,
                         slab.count,
                         a.row_stride,
                         a.column_stride};
    if (side_by_side_) return stage_side_by_side(lines, rows_, kBand, kBand * row_floats_, false);
    stage_rows(lines, rows_, row_floats_);
  }

  void stage_right(Span slab) const {
    if (p_.windows) return stage_windows(slab);
    const Matrices& b = p_.right;
    const auto lines = [&](int64_t column, int64_t count) {
      const int64_t start = matrix_ * b.batch_stride + slab.first * b.row_stride +
                            (block_.column + column) * b.column_stride;
      return Lines{element(b.data, p_.dtype, start),
                   p_.dtype,
                   count,
                   slab.count,
                   b.column_stride,
                   b.row_stride};
    };
    if (b.row_stride != 1) {
      return stage_side_by_side(lines(0, block_.columns), panels_, plan_.width, panel_floats_,
                                true);
    }
    for (int64_t j = 0; j < block_.columns; j += plan_.width) {
      const int64_t count = min(plan_.width, block_.columns - j);
      stage_panel(lines(j, count), panels_ + j / plan_.width * panel_floats_,
                  round_up(count, kLanes));
    }
  }

  void stage_windows(Span slab) const {
    find_corners(*p_.windows, {matrix_ * p_.inner + slab.first, slab.count}, corners_);
    for (int64_t k = 0; k < slab.count; k += kPixelsAtOnce) {
      const int64_t pixels = min(kPixelsAtOnce, slab.count - k);
      for (int64_t j = 0; j < block_.columns; j += plan_.width) {
        const int64_t count = min(plan_.width, block_.columns - j), width = round_up(count, kLanes);
        float* to = panels_ + j / plan_.width * panel_floats_ + k / plan_.step_elements * width;
        const bool direct = p_.dtype == Dtype::f32;
        gather_windows(*p_.windows, corners_ + k, pixels, {block_.column + j, count},
                       direct ? to : gathered_, width);
        if (!direct) stage_panel({gathered_, p_.dtype, count, pixels, 1, width}, to, width);
      }
    }
  }

  void multiply_held(Span panels, int64_t steps, bool first, bool last) const {
    const Run run = {0, steps};
    const int64_t band_bytes = kBand * row_floats_ * kStepBytes;
    const int64_t bands = ceil_div(block_.rows, kBand);
    // Earlier sums are read in the order in which they were written.
    float* sums = sums_ + (first && last ? 0 : panels.first * bands * kBand * plan_.width);
    for (int64_t band = 0; band < bands; ++band) {
      const int64_t row = band * kBand, height = min(kBand, block_.rows - row);
      Prefetch prefetch =
          prefetch_of(rows_, bands * band_bytes, (band + 1) * band_bytes, band_bytes,
                      steps * panels.count * tiles_in(height, plan_.width));
      for (int64_t panel = panels.first; panel < panels.first + panels.count; ++panel) {
        const int64_t count = min(plan_.width, block_.columns - panel * plan_.width);
        const int64_t width = round_up(count, kLanes);
        const Region region = {matrix_ * p_.rows + block_.row + row,
                               block_.column + panel * plan_.width, height, count};
        const QuickFinish quick = quick_finish(epilogue_, region);
        const bool is_done_in_tiles = last && is_quick(epilogue_) && count == width;
        if (last && !is_done_in_tiles) prefetch_region(epilogue_, region);
        multiply({.first_row = rows_ + row * row_floats_ + (is_scaled_ ? kBand : 0),
                  .row_bytes = (side_by_side_ ? 1 : row_floats_) * kStepBytes,
                  .count = height,
                  .runs = &run,
                  .panel = panels_ + panel * panel_floats_,
                  .width = width,
                  .pairs = uses_pairs(p_.dtype),
                  .sums = sums,
                  .sums_stride = width,
                  .accumulate = !first,
                  .finish = is_done_in_tiles ? &quick : nullptr,
                  .step_bytes = (side_by_side_ ? kBand : 1) * kStepBytes,
                  .row_scales = is_scaled_ ? rows_ + row * row_floats_ : nullptr},
                 prefetch);
        if (last && !is_done_in_tiles) finish_(epilogue_, sums, width, region);
        if (!(first && last)) sums += kBand * plan_.width;
      }
    }
  }

  const Product& p_;
  const Plan& plan_;
  const Epilogue& epilogue_;
  const Finish finish_;
  const bool side_by_side_;  // the left operand's rows
  const int64_t row_floats_;
  const int64_t panel_floats_;
  float* rows_;    // [band][row][step], or [band][step][row]
  float* panels_;  // [panel][step][column]
  float* sums_;
  Corner* corners_;
  float* gathered_;

  int64_t matrix_;
  Region block_;
  bool is_scaled_;
};

}  // namespace

void product(const Product& p, const Epilogue& epilogue, const Threads& threads) {
  const Plan plan(p, threads);
  parallel(threads, plan.workers, p.batch * plan.down * plan.across, [&](Tasks& tasks) {
    Worker worker(p, plan, epilogue);
    for (int64_t task; (task = tasks.next()) >= 0;) worker.run(task);
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
