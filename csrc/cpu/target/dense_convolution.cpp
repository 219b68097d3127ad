// Convolution of any size, stride, dilation and grouping, as tiles of pixels times packed panels.
//
// A task is one block of pixels times some panels. Within it, a slab of one panel stays in L2 while
// the block's tiles pass over it and prefetch the next slab, so cold weights cost little.

#include "cpu/target/copy.h"
#include "cpu/target/drivers.h"
#include "cpu/target/epilogue.h"
#include "cpu/target/pack.h"
#include "cpu/target/patch.h"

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
  const auto pointwise = [](const Axis& a) {
    return a.kernel == 1 && a.stride == 1 && a.padding == 0 && a.input == a.output;
  };
  const int64_t row = c.width.input * c.width.input_stride;
  if (pointwise(c.height) && pointwise(c.width) &&
      (c.height.input == 1 || c.height.input_stride == row) &&
      (c.batch == 1 || c.batch_stride == c.height.input * row)) {
    c.width.input = c.width.output = c.batch * c.height.input * c.width.input;
    c.height = {};
    c.batch = 1;
  }
  return c;
}

struct Plan {
  Plan(const Convolution& convolution, const Threads& threads)
      : c(flatten(convolution)),
        panels(c.filter),
        tile_height(tile_rows(panels.width / kLanes)),
        widen(!uses_pairs(c.filter.compute) && c.filter.compute != Dtype::f32),
        slab_steps(
            even_piece(panels.steps, min(kMostSlabSteps, l2_bytes() / 5 / (kMaxWidth * 4)))) {
    const double all_pixels = double(c.batch) * c.height.output * c.width.output;
    const double vectors = double(c.filter.groups) * panels.padded_outputs / kLanes;
    // A weight vector that comes from memory costs about as much as 16 FMAs.
    workers = workers_for(threads, vectors * (panels.steps + 8) * (all_pixels + 16));

    const int64_t pixel_bytes =
        panels.tap_steps * kStepBytes * min(c.filter.taps, c.height.stride * c.width.stride);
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
    whole_rows = !widen && slab_steps == panels.steps && panels.group_bytes <= l2_bytes() / 8 &&
                 patches >= 2 * workers;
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

  Convolution c;
  Panels panels;
  int64_t tile_height;
  bool widen;  // weights from 16 bits to fp32, a slab at a time
  int64_t slab_steps;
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
        quick_(is_quick(epilogue)),
        patch_(plan.c, plan.shape) {
    const int64_t sums_bytes = pixels_in(plan.shape) * panels_.width * sizeof(float);
    const int64_t slab_bytes = plan.widen ? plan.slab_steps * panels_.width * sizeof(float) : 0;
    const int64_t patch_bytes = round_up(patch_.bytes(), kCacheLine);
    char* memory =
        scratch(sums_bytes + slab_bytes + patch_bytes + pixels_in(plan.shape) * sizeof(char*));
    sums_ = reinterpret_cast<float*>(memory);
    widened_ = memory + sums_bytes;
    patch_memory_ = widened_ + slab_bytes;
    pixels_ = reinterpret_cast<const char**>(patch_memory_ + patch_bytes);
  }

  void run(int64_t task) {
    enter_patch(task / plan_.tasks_per_patch());
    if (plan_.whole_rows) return run_whole_rows();
    run_panel(task % panels_.count);
  }

 private:
  void enter_patch(int64_t index) {
    if (index == patch_index_) return;
    const Convolution& c = plan_.c;
    const Block block = plan_.block(index / c.filter.groups);
    patch_index_ = index;
    group_ = index % c.filter.groups;
    first_pixel_ = (block.images.first * c.height.output + block.rows.first) * c.width.output +
                   block.columns.first;
    // Tiles differ by at most one row: a last tile of one row would wait on FMA latency.
    tiles_ = ceil_div(pixels_in(block), plan_.tile_height);
    short_height_ = pixels_in(block) / tiles_;
    tall_tiles_ = pixels_in(block) % tiles_;
    patch_.fill(block, group_, patch_memory_, pixels_);
  }

  Span tile_pixels(int64_t tile) const {
    return {tile * short_height_ + min(tile, tall_tiles_), short_height_ + (tile < tall_tiles_)};
  }

  const char* weights(int64_t panel) const {
    return static_cast<const char*>(plan_.c.packed) + panels_.offset(group_, panel);
  }

  INTEL_EXT_INLINE void multiply(Tile& tile, Span pixels, int64_t panel, bool last_slab) const {
    const Filter& f = plan_.c.filter;
    const int64_t width = panels_.width_of(panel);
    const TileKernel kernel = tile_kernel(pixels.count, width / kLanes, uses_pairs(f.compute));
    tile.rows = pixels_ + pixels.first;
    if (!last_slab) return kernel(tile);

    const int64_t column = panel * panels_.width;
    const Region region = {first_pixel_ + pixels.first, group_ * f.outputs + column, pixels.count,
                           min(width, f.outputs - column)};
    prefetch_region(epilogue_, region);
    if (quick_ && region.columns == width) {
      const QuickFinish finish = quick_finish(epilogue_, region);
      tile.finish = &finish;
      kernel(tile);
      tile.finish = nullptr;
    } else {
      kernel(tile);
      finish_(epilogue_, tile.sums, tile.sums_stride, region);
    }
  }

  void run_whole_rows() {
    Tile tile = {nullptr,       runs_, patch_.runs({0, panels_.steps}, runs_),    nullptr, sums_,
                 panels_.width, false, {reinterpret_cast<uintptr_t>(sums_), 0, 0}};
    for (int64_t t = 0; t < tiles_; ++t) {
      for (int64_t panel = 0; panel < panels_.count; ++panel) {
        tile.panel = weights(panel);
        multiply(tile, tile_pixels(t), panel, true);
      }
    }
  }

  void run_panel(int64_t panel) {
    const int64_t width = panels_.width_of(panel);
    const int64_t step_bytes = width * panels_.lane_bytes;
    const bool one_slab = plan_.slab_steps == panels_.steps;
    // The tiles share out the prefetching of the next slab, which follows this one in memory.
    const int64_t pace = min(kCacheLine, ceil_div(step_bytes, tiles_));
    for (int64_t first = 0; first < panels_.steps; first += plan_.slab_steps) {
      const int64_t steps = min(plan_.slab_steps, panels_.steps - first);
      const char* slab = weights(panel) + first * step_bytes;
      Tile tile = {nullptr,
                   runs_,
                   patch_.runs({first, steps}, runs_),
                   slab,
                   nullptr,
                   width,
                   first > 0,
                   {reinterpret_cast<uintptr_t>(slab + steps * step_bytes), pace, 0}};
      if (plan_.widen) {
        convert(widened_, Dtype::f32, slab, plan_.c.filter.compute, steps * width, Dtype::f32);
        tile.panel = widened_;
      }
      for (int64_t t = 0; t < tiles_; ++t) {
        const Span pixels = tile_pixels(t);
        tile.sums = one_slab ? sums_ : sums_ + pixels.first * width;
        multiply(tile, pixels, panel, first + steps == panels_.steps);
        tile.prefetch.address += steps * pace;
      }
    }
  }

  const Plan& plan_;
  const Panels& panels_;
  const Epilogue& epilogue_;
  const Finish finish_;
  const bool quick_;
  const Patch patch_;
  float* sums_;
  char* widened_;
  char* patch_memory_;
  const char** pixels_;
  Run runs_[kMostSlabSteps];

  int64_t patch_index_ = -1;
  int64_t group_ = 0;
  int64_t first_pixel_ = 0;
  int64_t tiles_ = 0;
  int64_t short_height_ = 0;
  int64_t tall_tiles_ = 0;
};

}  // namespace

void dense_convolution(const Convolution& c, const Epilogue& epilogue, const Threads& threads) {
  const Plan plan(c, threads);
  parallel(threads, plan.workers, plan.patches * plan.tasks_per_patch(), [&](Tasks& tasks) {
    Worker worker(plan, epilogue);
    for (int64_t task; (task = tasks.next()) >= 0;) worker.run(task);
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
