// Convolution of any size, stride, dilation and grouping, as tiles of pixels times packed panels.
//
// A task is one block of pixels times some panels. Within it, a slab of one panel stays in L2 while
// the block's tiles pass over it and prefetch the next slab, so cold weights cost little.

#include "cpu/kernels/conv/patch.h"
#include "cpu/kernels/conv/scaled_windows.h"
#include "cpu/kernels/drivers.h"
#include "cpu/kernels/isa/copy.h"
#include "cpu/kernels/matmul/epilogue.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// All weights are read again for each block, mostly from L3 or memory. At 96 pixels that is under
// one byte a cycle for fp32.
constexpr int64_t kFewestPixels = 96;
constexpr int64_t kMostPixels = 288;
constexpr int64_t kMostSlabSteps = 768;

// The shape of a block of about `pixels`, such that there are, if possible, a multiple of `shares`.
Block block_shape(const Convolution& c, int64_t pixels, int64_t tile_height, int64_t shares) {
  const int64_t height = c.height.output;
  const int64_t width = c.width.output;
  const auto piece = [&](int64_t total, int64_t limit, int64_t outer) {
    return ceil_div(total, round_up(ceil_div(total, limit), outer >= shares ? 1 : shares));
  };
  if (width > pixels || c.batch * height < shares) {
    return {{0, 1}, {0, 1}, {0, round_up(piece(width, pixels, c.batch * height), tile_height)}};
  }
  if (height * width > pixels || c.batch < shares) {
    return {{0, 1}, {0, piece(height, (pixels + width / 2) / width, c.batch)}, {0, width}};
  }
  return {{0, piece(c.batch, pixels / (height * width), 1)}, {0, height}, {0, width}};
}

int64_t pixels_in(const Block& b) { return b.images.count * b.rows.count * b.columns.count; }

// A pointwise convolution over evenly spaced pixels is one long row, which cuts into whole tiles.
Convolution flatten(Convolution c) {
  const int64_t row = c.width.input * c.width.input_stride;
  const int64_t slice = c.height.input * row;
  if (is_pointwise(c.depth) && is_pointwise(c.height) && is_pointwise(c.width) &&
      (c.height.input == 1 || c.height.input_stride == row) &&
      (c.depth.input == 1 || c.depth.input_stride == slice) &&
      (c.batch == c.depth.input || c.batch_stride == c.depth.input * slice)) {
    c.width.input = c.width.output = c.batch * c.height.input * c.width.input;
    c.depth = c.height = {};
    c.batch = 1;
  }
  return c;
}

struct Plan {
  Plan(const Convolution& convolution, const Threads& threads)
      : given(convolution),
        c(flatten(convolution)),
        panels(c.filter),
        scaled_panels(c.filter, Method::int16),
        scaled(c.method == Method::int16),
        image_pixels(convolution.height.output * convolution.width.output),
        tile_height(tile_rows(panels.width / kLanes)),
        widen(!scaled && !uses_pairs(c.filter.compute) && c.filter.compute != Dtype::f32),
        by_taps(!scaled && share_of_work(c) < 1),
        steps(scaled ? scaled_panels.blocks.steps : panels.steps),
        slab_steps(scaled ? min(steps, scaled_panels.blocks.length / 2)
                          : even_piece(by_taps ? panels.tap_steps : steps,
                                       min(kMostSlabSteps, l2_bytes() / 5 / (panels.width * 4)))),
        tap_slabs(ceil_div(panels.tap_steps, slab_steps)),
        weight_bytes(scaled ? scaled_panels.weight_bytes : c.filter.groups * panels.group_bytes) {
    const double all_pixels = double(c.batch) * c.height.output * c.width.output;
    const double vectors = double(c.filter.groups) * panels.padded_outputs / kLanes;
    // A weight vector that comes from memory costs about as much as 16 FMAs, and one from L2 as 2.
    workers = workers_for(
        threads, vectors * (steps + 8) * (all_pixels + (weight_bytes <= l2_bytes() / 2 ? 2 : 16)));

    const int64_t pixel_bytes =
        kStepBytes *
        (scaled ? steps
                : panels.tap_steps *
                      min(c.filter.taps, c.depth.kernel * c.height.stride * c.width.stride));
    int64_t pixels = clamp(l2_bytes() / 3 / pixel_bytes, kFewestPixels, kMostPixels);
    // Workers that share out pixels each read all the weights; those that share out panels each
    // read all the input, which is dearer, since it lies in the others' caches.
    const bool share_pixels = all_pixels * 2 >= panels.padded_outputs * c.filter.taps &&
                              all_pixels >= 4 * tile_height * workers;
    for (;; pixels /= 2) {
      shape = block_shape(c, pixels, tile_height, share_pixels ? workers : 1);
      across = ceil_div(c.width.output, shape.columns.count);
      down = ceil_div(c.height.output, shape.rows.count);
      patches = ceil_div(c.batch, shape.images.count) * down * across * c.filter.groups;
      // With four tasks a worker, none idles for long at the end.
      if (workers == 1 || patches * panels.count >= 4 * workers || pixels < 8 * tile_height) break;
    }
    // Weights that fit in a corner of L2 stay there, and each tile of pixels visits all panels, so
    // that output is written in order.
    whole_rows = !widen && !by_taps && slab_steps == steps &&
                 weight_bytes / c.filter.groups <= l2_bytes() / 8 && patches >= 2 * workers;
  }

  Block block(int64_t index) const {
    const auto piece = [](int64_t i, int64_t size, int64_t total) {
      return Span{i * size, min(size, total - i * size)};
    };
    return {piece(index / (across * down), shape.images.count, c.batch),
            piece(index / across % down, shape.rows.count, c.height.output),
            piece(index % across, shape.columns.count, c.width.output)};
  }

  int64_t tasks_per_patch() const { return whole_rows ? 1 : panels.count; }

  const Convolution& given;
  Convolution c;
  Panels panels;
  ScaledPanels scaled_panels;
  bool scaled;
  int64_t image_pixels;
  int64_t tile_height;
  bool widen;  // weights from 16 bits to fp32, a slab at a time
  bool by_taps;
  int64_t steps;
  int64_t slab_steps;
  int64_t tap_slabs;  // if it goes by taps
  int64_t weight_bytes;
  int workers;
  Block shape;
  int64_t across;  // blocks
  int64_t down;
  int64_t patches;  // blocks times groups
  bool whole_rows;
};

class Worker {
 public:
  Worker(const Plan& plan, const Epilogue& epilogue)
      : plan_(plan),
        panels_(plan.panels),
        epilogue_(epilogue),
        finish_(finish_for(epilogue)),
        quick_(is_quick(epilogue) && !plan.c.placement.column),
        patch_(plan.c, plan.shape, plan.by_taps),
        windows_(plan.c, pixels_in(plan.shape)),
        weights_(static_cast<const char*>(plan.scaled ? plan.c.scaled : plan.c.packed)) {
    carve_scratch([&](const auto& take) {
      take(sums_, pixels_in(plan.shape) * panels_.width * sizeof(float));
      take(widened_, plan.widen ? plan.slab_steps * panels_.width * sizeof(float) : 0);
      take(patch_memory_, plan.scaled ? windows_.bytes() : patch_.bytes());
      take(gated_, plan.c.gate ? pixels_in(plan.shape) * gated_stride() * sizeof(float) : 0);
      take(pixels_, pixels_in(plan.shape) * sizeof(char*));
      take(spans_, plan.by_taps * plan.shape.images.count * plan.shape.rows.count * sizeof(Span));
    });
  }

  bool run(int64_t task) {
    if (!enter_patch(task / plan_.tasks_per_patch())) return false;
    const int64_t panel = task % panels_.count;
    plan_.whole_rows ? run_whole_rows() : plan_.by_taps ? run_by_taps(panel) : run_panel(panel);
    return true;
  }

 private:
  bool enter_patch(int64_t index) {
    if (index == patch_index_) return true;
    const Convolution& c = plan_.c;
    const Block block = block_ = plan_.block(index / c.filter.groups);
    patch_index_ = index;
    group_ = index % c.filter.groups;
    first_pixel_ = (block.images.first * c.height.output + block.rows.first) * c.width.output +
                   block.columns.first;
    pixel_count_ = pixels_in(block);
    if (plan_.scaled) return windows_.fill({first_pixel_, pixel_count_}, patch_memory_, pixels_);
    patch_.fill(block, group_, patch_memory_, pixels_);
    if (c.gate) gate_pixels();
    return true;
  }

  int64_t gated_stride() const { return round_up(plan_.c.filter.inputs, kLanes); }

  void gate_pixels() {
    const int64_t channels = plan_.c.filter.inputs;
    for (int64_t i = 0; i < pixel_count_; ++i) {
      const float* gate = plan_.c.gate + (first_pixel_ + i) / plan_.image_pixels * channels;
      const float* from = reinterpret_cast<const float*>(pixels_[i]);
      float* to = gated_ + i * gated_stride();
      int64_t j = 0;
      for (; j + kLanes <= channels; j += kLanes) store(to + j, load(from + j) * load(gate + j));
      for (; j < channels; ++j) to[j] = from[j] * gate[j];
      pixels_[i] = reinterpret_cast<const char*>(to);
    }
  }

  Span steps_of(int64_t slab) const {
    if (plan_.by_taps) {
      const int64_t within = slab % plan_.tap_slabs * plan_.slab_steps;
      return {slab / plan_.tap_slabs * panels_.tap_steps + within,
              min(plan_.slab_steps, panels_.tap_steps - within)};
    }
    return {slab * plan_.slab_steps, min(plan_.slab_steps, plan_.steps - slab * plan_.slab_steps)};
  }

  // In `weights_`.
  Span bytes_of(int64_t panel, int64_t slab) const {
    const ScaledPanels& scaled = plan_.scaled_panels;
    if (plan_.scaled) return {scaled.offset(panel, slab), scaled.block_bytes(panel, slab)};
    const int64_t step_bytes = panels_.width_of(panel) * panels_.lane_bytes;
    const Span steps = steps_of(slab);
    return {panels_.offset(group_, panel) + steps.first * step_bytes, steps.count * step_bytes};
  }

  // Returns how many there are.
  int64_t list_runs(Span steps) {
    if (!plan_.scaled) return patch_.runs(steps, runs_);
    runs_[0] = {steps.first * kStepBytes, steps.count};
    return 1;
  }

  // Calls `body` for runs of pixels whose sums stay in L1 until they are finished.
  template <class Body>
  void for_each_part(const Body& body) const {
    for (int64_t first = 0; first < pixel_count_;) {
      const int64_t left = pixel_count_ - first;
      const int64_t count = left < kWholeTiles + kMaxRows ? left : kWholeTiles;
      body(Span{first, count});
      first += count;
    }
  }

  bool is_quick_panel(int64_t panel) const {
    return quick_ &&
           (panel + 1 < panels_.count || panels_.padded_outputs == plan_.c.filter.outputs);
  }

  Region region_of(Span pixels, int64_t panel) const {
    const int64_t outputs = plan_.c.filter.outputs, column = panel * panels_.width;
    return {first_pixel_ + pixels.first, group_ * outputs + column, pixels.count,
            min(panels_.width_of(panel), outputs - column)};
  }

  void finish(const float* sums, int64_t stride, const Region& r) const {
    const Convolution& c = plan_.given;
    const Placement& p = c.placement;
    if (!p.column) return finish_(epilogue_, sums, stride, r);
    for (int64_t done = 0; done < r.rows;) {
      const int64_t line = (r.row + done) / c.width.output, x = (r.row + done) % c.width.output;
      const int64_t image = line / c.height.output, count = min(r.rows - done, c.width.output - x);
      const int64_t start = image / c.depth.output * p.volume + image % c.depth.output * p.slice +
                            line % c.height.output * p.row;
      finish_(every_nth_row(epilogue_, start, p.column), sums + done * stride, stride,
              {x, r.column, count, r.columns});
      done += count;
    }
  }

  // Multiplies the last slab of the sum, and applies the epilogue.
  INTEL_EXT_INLINE void complete(Tiles tiles, Span pixels, int64_t panel,
                                 Prefetch& prefetch) const {
    const Region region = region_of(pixels, panel);
    tiles.rows += pixels.first;
    tiles.count = pixels.count;
    if (tiles.row_scales) tiles.row_scales += pixels.first;
    if (tiles.accumulate) tiles.sums += pixels.first * tiles.sums_stride;
    if (is_quick_panel(panel)) {
      const QuickFinish quick = quick_finish(epilogue_, region);
      tiles.finish = &quick;
      multiply(tiles, prefetch);
    } else {
      if (!plan_.c.placement.column) prefetch_region(epilogue_, region);
      multiply(tiles, prefetch);
      finish(tiles.sums, tiles.sums_stride, region);
    }
  }

  Tiles tiles_for(int64_t panel, int64_t slab, int64_t run_count) const {
    const int64_t width = panels_.width_of(panel);
    return {.rows = pixels_,
            .count = pixel_count_,
            .runs = runs_,
            .run_count = run_count,
            .panel = weights_ + bytes_of(panel, slab).first,
            .width = width,
            .pairs = uses_pairs(plan_.c.filter.compute),
            .sums = sums_,
            .sums_stride = width,
            .accumulate = slab > 0,
            .row_scales = plan_.scaled ? windows_.scales(patch_memory_, slab) : nullptr};
  }

  void run_whole_rows() {
    const int64_t run_count = list_runs(steps_of(0));
    Prefetch none = {weights_, 0};
    for_each_part([&](Span pixels) {
      for (int64_t panel = 0; panel < panels_.count; ++panel) {
        complete(tiles_for(panel, 0, run_count), pixels, panel, none);
      }
    });
  }

  Tiles enter_slab(int64_t panel, int64_t slab) {
    const Span steps = steps_of(slab);
    Tiles tiles = tiles_for(panel, slab, list_runs(steps));
    if (plan_.widen) {
      convert(widened_, Dtype::f32, tiles.panel, plan_.c.filter.compute, steps.count * tiles.width,
              Dtype::f32);
      tiles.panel = widened_;
    }
    return tiles;
  }

  // Lists the block's pixels that have this tap inside the input. Returns how many spans they are.
  int64_t list_spans(int64_t tap) {
    const Convolution& c = plan_.c;
    const auto overlap = [](Span a, Span own) {
      const int64_t first = max(a.first, own.first);
      return Span{first - own.first, min(a.first + a.count, own.first + own.count) - first};
    };
    const int64_t line = tap / c.width.kernel;
    const Span columns = overlap(outputs_inside(c.width, tap % c.width.kernel), block_.columns);
    const Span rows = overlap(outputs_inside(c.height, line % c.height.kernel), block_.rows);
    int64_t count = 0;
    for (int64_t i = 0; i < block_.images.count && columns.count > 0; ++i) {
      if (!Slice(c, block_.images.first + i, line / c.height.kernel).is_inside) continue;
      for (int64_t y = rows.first; y < rows.first + rows.count; ++y) {
        const int64_t first = (i * block_.rows.count + y) * block_.columns.count + columns.first;
        if (count == 0 || spans_[count - 1].first + spans_[count - 1].count != first)
          spans_[count++] = {first, 0};
        spans_[count - 1].count += columns.count;
      }
    }
    return count;
  }

  void run_by_taps(int64_t panel) {
    const int64_t width = panels_.width_of(panel);
    __builtin_memset(sums_, 0, pixel_count_ * width * sizeof(float));
    for (int64_t tap = 0; tap < plan_.c.filter.taps; ++tap) {
      const int64_t spans = list_spans(tap);
      int64_t all_tiles = 0;
      for (int64_t i = 0; i < spans; ++i) all_tiles += tiles_in(spans_[i].count, width);
      for (int64_t slab = tap * plan_.tap_slabs; spans && slab < (tap + 1) * plan_.tap_slabs;
           ++slab) {
        const Span bytes = bytes_of(panel, slab);
        Prefetch prefetch = prefetch_of(weights_, plan_.weight_bytes, bytes.first + bytes.count,
                                        bytes.count, steps_of(slab).count * all_tiles);
        Tiles tiles = enter_slab(panel, slab);
        tiles.accumulate = true;
        for (int64_t i = 0; i < spans; ++i) {
          tiles.rows = pixels_ + spans_[i].first;
          tiles.sums = sums_ + spans_[i].first * width;
          tiles.count = spans_[i].count;
          multiply(tiles, prefetch);
        }
      }
    }
    finish(sums_, width, region_of({0, pixel_count_}, panel));
  }

  void run_panel(int64_t panel) {
    const int64_t width = panels_.width_of(panel);
    for (int64_t slab = 0; slab * plan_.slab_steps < plan_.steps; ++slab) {
      const Span steps = steps_of(slab), bytes = bytes_of(panel, slab);
      // The tiles share out the prefetching of the next slab, which follows this one in memory.
      Prefetch prefetch = prefetch_of(weights_, plan_.weight_bytes, bytes.first + bytes.count,
                                      bytes.count, steps.count * tiles_in(pixel_count_, width));
      const Tiles tiles = enter_slab(panel, slab);
      if (steps.first + steps.count < plan_.steps) {
        multiply(tiles, prefetch);
      } else if (is_quick_panel(panel)) {
        complete(tiles, {0, pixel_count_}, panel, prefetch);
      } else {
        for_each_part([&](Span pixels) { complete(tiles, pixels, panel, prefetch); });
      }
    }
  }

  const Plan& plan_;
  const Panels& panels_;
  const Epilogue& epilogue_;
  const Finish finish_;
  const bool quick_;
  const Patch patch_;
  const ScaledWindows windows_;
  const char* const weights_;
  float* sums_;
  char* widened_;
  char* patch_memory_;
  float* gated_;
  const char** pixels_;
  Span* spans_;
  Run runs_[kMostSlabSteps];

  int64_t patch_index_ = -1;
  Block block_ = {};
  int64_t group_ = 0;
  int64_t first_pixel_ = 0;
  int64_t pixel_count_ = 0;
};

}  // namespace

bool dense_convolution(const Convolution& c, const Epilogue& epilogue, const Threads& threads) {
  const Plan plan(c, threads);
  return parallel_while(threads, plan.workers, plan.patches * plan.tasks_per_patch(),
                        [&] { return Worker(plan, epilogue); });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
