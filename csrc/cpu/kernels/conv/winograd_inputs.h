// The cells of 4x4 outputs that Winograd's algorithm cuts a layer into, and their inputs.
#pragma once

#include "cpu/kernels/conv/geometry.h"
#include "cpu/kernels/conv/winograd_transforms.h"
#include "cpu/kernels/isa/elements.h"
#include "cpu/kernels/isa/partition.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET::winograd {

// An output pixel, and so also the first position of the padded input that it reads.
struct Corner {
  int64_t image, y, x;
};

// A filter is a stack of *layers* of 3x3 taps, whose inputs are taken for further channels. Those
// of a volume lie along its depth. A long filter on a line is folded into them, three taps to a
// row: a cell's rows are then three positions apart, and its last column repeats the next row's
// first.
//
// With a dilation, each phase of the outputs has cells of its own.
struct Cells {
  explicit Cells(const Convolution& c)
      : is_line(c.height.kernel == 1),
        layers(is_line ? ceil_div(c.width.kernel, 9) : c.depth.kernel),
        dy(is_line ? 1 : c.height.dilation),
        dx(c.width.dilation),
        height(is_line ? 1 : kOutputs),
        width(is_line ? 3 * kOutputs : kOutputs),
        in_row(ceil_div(ceil_div(c.width.output, dx), width)),
        in_column(ceil_div(ceil_div(c.height.output, dy), height)),
        across(min(dx, c.width.output) * in_row),
        down(min(dy, c.height.output) * in_column),
        count(c.batch * down * across) {}

  Corner corner(int64_t cell) const {
    const int64_t row = cell / across, i = row % down, j = cell % across;
    return {row / down, i / in_column + i % in_column * height * dy,
            j / in_row + j % in_row * width * dx};
  }

  INTEL_EXT_INLINE Corner moved(Corner at, int64_t rows, int64_t columns) const {
    if (is_line) return {at.image, at.y, at.x + (3 * rows + columns) * dx};
    return {at.image, at.y + rows * dy, at.x + columns * dx};
  }

  bool is_line;
  int64_t layers;
  int64_t dy, dx;
  int64_t height, width;      // of a cell, in outputs of its phase
  int64_t in_row, in_column;  // of one phase
  int64_t across, down;
  int64_t count;
};

// The padded input as one layer of the filter sees it from an output pixel.
class LayerInput {
 public:
  LayerInput(const Convolution& c, const Cells& cells, Corner at, int64_t layer, const char* zeros)
      : c_(c),
        cells_(cells),
        slice_(c, at.image, cells.is_line ? 0 : layer),
        origin_(cells.moved(at, cells.is_line ? 3 * layer : 0, 0)),
        zeros_(zeros) {}

  // The channels at this row and column.
  INTEL_EXT_INLINE const char* operator()(int64_t i, int64_t j) const {
    const Corner at = cells_.moved(origin_, i, j);
    const Axis &height = c_.height, &width = c_.width;
    const int64_t y = at.y - height.padding, x = at.x - width.padding;
    if (!slice_.is_inside || y < 0 || y >= height.input || x < 0 || x >= width.input) return zeros_;
    return element(c_.input, c_.input_dtype,
                   slice_.offset + y * height.input_stride + x * width.input_stride);
  }

  // The bytes between rows and between columns, if the first `points` of each all lie inside.
  INTEL_EXT_INLINE bool find_steps(int points, int64_t& down, int64_t& across) const {
    across = cells_.dx * c_.width.input_stride * size_of(c_.input_dtype);
    down =
        cells_.is_line ? 3 * across : cells_.dy * c_.height.input_stride * size_of(c_.input_dtype);
    return (*this)(0, 0) != zeros_ && (*this)(points - 1, points - 1) != zeros_;
  }

 private:
  const Convolution& c_;
  const Cells& cells_;
  const Slice slice_;
  const Corner origin_;
  const char* const zeros_;
};

class CellInput {
 public:
  explicit CellInput(const LayerInput& input) {
    int64_t down, across;
    const bool is_inside = input.find_steps(kPoints, down, across);
    const char* const first = input(0, 0);
    for (int x = 0; x < kPoints; ++x) {
      for (int y = 0; y < kPoints; ++y)
        pixels_[x][y] = is_inside ? first + y * down + x * across : input(y, x);
    }
  }

  // Writes whole vectors of the channels to each plane. Planes are `plane` floats apart.
  template <Dtype kDtype>
  void transform(Span channels, Dtype rounding, float* to, int64_t plane) const {
    const auto [first, count] = channels;
    int64_t j = 0;
    for (; j + kLanes <= count; j += kLanes)
      transform_vector<kDtype, true>(first + j, kLanes, rounding, to + j, plane);
    if (j < count) transform_vector<kDtype, false>(first + j, count - j, rounding, to + j, plane);
  }

 private:
  template <Dtype kDtype, bool kWhole>
  INTEL_EXT_INLINE void transform_vector(int64_t channel, int64_t count, Dtype rounding, float* to,
                                         int64_t plane) const {
    Vec half[kPoints][kPoints];
    for (int x = 0; x < kPoints; ++x) {
      Vec d[kPoints];
      INTEL_EXT_UNROLL
      for (int y = 0; y < kPoints; ++y) {
        d[y] = load(element(pixels_[x][y], kDtype, channel), kDtype, kWhole ? kLanes : count);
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

  const char* pixels_[kPoints][kPoints];
};

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET::winograd
