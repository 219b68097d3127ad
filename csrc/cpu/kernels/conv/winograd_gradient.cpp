// The gradient of a 3x3 convolution's weight by Winograd's algorithm, in floats.
//
// It is the forward pass with two transforms transposed: for each plane, the result's gradient
// times the input, summed over all cells. A task is one block of outputs times one of inputs, over
// one piece of the cells.

#include "cpu/gradients.h"
#include "cpu/kernels/conv/winograd_plan.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

using namespace winograd;

// Blocks of this side spend an eighth of their time on transforms.
constexpr int64_t kMostChannels = 128;
constexpr int64_t kCellsAtOnce = 48;
// The planes' sums are about as large as the nine results, unless something outside the windows
// that the gradient reaches has cancelled. Below this share, three bits are lost to that.
constexpr float kLeastShare = 0x1p-3f;
// Below this share a result may be nothing but the rounding of the sums, and truly zero.
constexpr float kNoise = 0x1p-17f;

struct Blocking {
  explicit Blocking(const Convolution& c)
      : cells(c),
        outputs(round_up(even_piece(c.filter.outputs, kMostChannels), kLanes)),
        inputs(round_up(even_piece(c.filter.inputs, kMostChannels), kLanes)),
        down(ceil_div(c.filter.outputs, outputs)),
        across(ceil_div(c.filter.inputs, inputs)),
        width(panel_width(inputs)) {}

  Cells cells;
  int64_t outputs, inputs;  // of a block
  int64_t down, across;     // blocks
  int64_t width;            // of a panel of inputs
};

class Worker {
 public:
  Worker(const WeightGradient& g, const Blocking& b)
      : g_(g),
        c_(g.convolution),
        b_(b),
        // The extra lines keep steps and planes in different cache sets.
        step_floats_(b.outputs + 16),
        plane_floats_(round_up(kCellsAtOnce * (b.inputs + step_floats_), 32) + 16),
        sum_floats_(round_up(b.outputs * b.inputs, 32) + 16) {
    const int64_t zero_bytes = max(c_.filter.inputs, c_.filter.outputs) * sizeof(float);
    carve_scratch([&](const auto& take) {
      take(planes_, kPlanes * plane_floats_ * sizeof(float));
      take(sums_, kPlanes * sum_floats_ * sizeof(float));
      take(zeros_, zero_bytes);
    });
    __builtin_memset(zeros_, 0, zero_bytes);
  }

  bool run(int64_t task) {
    const int64_t output = task / b_.across % b_.down * b_.outputs;
    const int64_t input = task % b_.across * b_.inputs, piece = task / (b_.across * b_.down);
    outputs_ = {output, min(b_.outputs, c_.filter.outputs - output)};
    inputs_ = {input, min(b_.inputs, c_.filter.inputs - input)};
    const int64_t first = b_.cells.count * piece / g_.pieces;
    const Pieces chunks(b_.cells.count * (piece + 1) / g_.pieces - first, kCellsAtOnce);
    for (int64_t i = 0; i < chunks.count; ++i) {
      with_dtype(c_.input_dtype, [&](auto dtype) {
        for (int64_t cell = 0; cell < chunks[i].count; ++cell)
          transform<decltype(dtype)::kDtype>(b_.cells.corner(first + chunks[i].first + cell), cell);
      });
      multiply_planes(chunks[i].count, i > 0);
    }
    return write_out(g_.out + piece * c_.filter.outputs * c_.filter.taps * c_.filter.inputs);
  }

 private:
  int64_t width_at(int64_t input) const {
    return min(b_.width, round_up(inputs_.count, kLanes) - input);
  }

  template <Dtype kDtype>
  void transform(Corner at, int64_t cell) const {
    const CellInput input({c_, b_.cells, at, 0, zeros_});
    for (int64_t panel = 0; panel < inputs_.count; panel += b_.width) {
      input.transform<kDtype>({inputs_.first + panel, min(b_.width, inputs_.count - panel)},
                              Dtype::f32, planes_ + panel * kCellsAtOnce + cell * width_at(panel),
                              plane_floats_);
    }
    const int64_t height = c_.height.output, width = c_.width.output;
    const char* pixels[kOutputs][kOutputs];
    for (int64_t y = 0; y < kOutputs; ++y) {
      for (int64_t x = 0; x < kOutputs; ++x) {
        const Corner own = b_.cells.moved(at, y, x);
        const int64_t pixel = (at.image * height + own.y) * width + own.x;
        pixels[x][y] =
            own.y < height && own.x < width
                ? element(g_.gradient, kDtype, pixel * c_.filter.outputs + outputs_.first)
                : zeros_;
      }
    }
    for (int64_t j = 0; j < outputs_.count; j += kLanes) {
      Vec half[kOutputs][kPoints];
      for (int x = 0; x < kOutputs; ++x) {
        Vec column[kOutputs];
        INTEL_EXT_UNROLL
        for (int y = 0; y < kOutputs; ++y)
          column[y] = load(element(pixels[x][y], kDtype, j), kDtype, outputs_.count - j);
        transform_output_back(column, half[x]);
      }
      float* to = planes_ + kCellsAtOnce * b_.inputs + cell * step_floats_ + j;
      for (int y = 0; y < kPoints; ++y) {
        Vec m[kPoints];
        transform_output_back({half[0][y], half[1][y], half[2][y], half[3][y]}, m);
        INTEL_EXT_UNROLL
        for (int x = 0; x < kPoints; ++x, to += plane_floats_) store(to, m[x]);
      }
    }
  }

  void multiply_planes(int64_t cells, bool accumulate) const {
    const Run run = {0, cells};
    const int64_t bytes = plane_floats_ * sizeof(float);
    const int64_t tiles = ceil_div(inputs_.count, b_.width) * tiles_in(outputs_.count, b_.width);
    for (int64_t plane = 0; plane < kPlanes; ++plane) {
      const float* operands = planes_ + plane * plane_floats_;
      Prefetch prefetch =
          prefetch_of(planes_, kPlanes * bytes, (plane + 1) * bytes, bytes, cells * tiles);
      for (int64_t panel = 0; panel < inputs_.count; panel += b_.width) {
        multiply({.first_row = operands + kCellsAtOnce * b_.inputs,
                  .row_bytes = kStepBytes,
                  .count = outputs_.count,
                  .runs = &run,
                  .panel = operands + panel * kCellsAtOnce,
                  .width = width_at(panel),
                  .pairs = false,
                  .sums = sums_ + plane * sum_floats_ + panel * b_.outputs,
                  .sums_stride = width_at(panel),
                  .accumulate = accumulate,
                  .step_bytes = step_floats_ * kStepBytes},
                 prefetch);
      }
    }
  }

  // Returns whether every output and every input has kept its share, and is finite.
  bool write_out(float* out) const {
    const int64_t inputs = c_.filter.inputs;
    Vec input_margins[kMostChannels / kLanes] = {};
    bool stands = true;
    for (int64_t output = 0; output < outputs_.count; ++output) {
      Vec output_margin = {};
      for (int64_t j = 0; j < inputs_.count; j += kLanes) {
        const int64_t panel = j / b_.width * b_.width;
        const Vec margin = write_filters(
            sums_ + panel * b_.outputs + output * width_at(panel) + j - panel,
            out + (outputs_.first + output) * 9 * inputs + inputs_.first + j, inputs_.count - j);
        output_margin += margin;
        input_margins[j / kLanes] += margin;
      }
      const float margin = sum_lanes(output_margin);
      stands &= margin >= 0 && margin < kInfinity;
    }
    for (const Vec margin : input_margins) stands &= !any_lane(margin < 0.f);
    return stands;
  }

  // Returns by how much their mean size is above its least share.
  INTEL_EXT_INLINE Vec write_filters(const float* sums, float* to, int64_t count) const {
    Vec half[kPoints][3], level = {}, size = {};
    for (int y = 0; y < kPoints; ++y) {
      Vec m[kPoints];
      INTEL_EXT_UNROLL
      for (int x = 0; x < kPoints; ++x, sums += sum_floats_) level += absolute(m[x] = load(sums));
      transform_filter_back(m, half[y]);
    }
    level *= 1.f / kPlanes;
    for (int x = 0; x < 3; ++x) {
      Vec m[kPoints], taps[3];
      INTEL_EXT_UNROLL
      for (int y = 0; y < kPoints; ++y) m[y] = half[y][x];
      transform_filter_back(m, taps);
      INTEL_EXT_UNROLL
      for (int y = 0; y < 3; ++y) {
        size += absolute(taps[y]);
        store(to + (3 * y + x) * c_.filter.inputs,
              absolute(taps[y]) < kNoise * level ? Vec{} : taps[y], Dtype::f32, count);
      }
    }
    return size * (1.f / 9) - kLeastShare * level;
  }

  const WeightGradient& g_;
  const Convolution& c_;
  const Blocking& b_;
  const int64_t step_floats_;
  const int64_t plane_floats_;
  const int64_t sum_floats_;
  float* planes_;  // each is the input as [panel][cell][input], then the gradient as [cell][output]
  float* sums_;    // [plane][panel][output][input]
  char* zeros_;
  Span outputs_, inputs_;  // of the task
};

}  // namespace

int64_t weight_gradient_pieces(const Convolution& c, const Threads& threads) {
  if (!fits(c) || c.filter.taps != 9 || c.height.kernel != 3) return 0;
  const Blocking b(c);
  const Filter& f = c.filter;
  const double inputs = ceil_div(f.inputs, kLanes), outputs = ceil_div(f.outputs, kLanes);
  const double filters = inputs * f.outputs;
  const double cost = filters * (b.cells.count * kPlanes + 3 * kFilterCost) +
                      b.cells.count * (inputs * b.down + outputs * b.across) * kInputCost;
  // The direct product also gathers each window.
  const double direct = 9.0 * c.batch * c.height.output * c.width.output *
                        (filters / (uses_pairs(f.compute) ? 2 : 1) + 8 * inputs);
  if (cost >= 0.9 * direct || min(f.inputs, f.outputs) < 16) return 0;
  // Each piece writes all the filters, which takes as long as ten cells.
  return clamp(ceil_div(3 * threads.count - 2, b.down * b.across), 1,
               max(1, b.cells.count / (2 * kCellsAtOnce)));
}

bool weight_gradient(const WeightGradient& g, const Threads& threads) {
  const Blocking b(g.convolution);
  return parallel_while(threads, threads.count, g.pieces * b.down * b.across,
                        [&] { return Worker(g, b); });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
