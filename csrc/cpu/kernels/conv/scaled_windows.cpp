#include "cpu/kernels/conv/scaled_windows.h"

#include "cpu/kernels/conv/geometry.h"
#include "cpu/kernels/isa/copy.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// An input that overflows fp16 must show as infinite, so it may not skip the rounding.
bool is_matrix(const Convolution& c) {
  return c.filter.taps == 1 && c.batch == 1 && c.depth.padding == 0 && c.height.output == 1 &&
         c.height.padding == 0 && c.width.stride == 1 && c.width.padding == 0 &&
         c.width.output == c.width.input &&
         (c.filter.compute != Dtype::f16 || c.input_dtype == c.filter.compute);
}

}  // namespace

ScaledWindows::ScaledWindows(const Convolution& c, int64_t most)
    : c_(c),
      layout_(c.filter, Method::int16),
      most_(most),
      gathered_offset_(most * layout_.blocks.row_bytes()),
      in_place_(is_matrix(c)),
      scales_offset_(gathered_offset_ + (in_place_ ? 0 : kLanes * gathered_bytes())) {}

int64_t ScaledWindows::bytes() const {
  return scales_offset_ + layout_.blocks.count * most_ * sizeof(float);
}

int64_t ScaledWindows::gathered_bytes() const {
  return layout_.blocks.row_bytes() / 2 * size_of(c_.filter.compute);
}

// Into rows of the compute dtype.
void ScaledWindows::gather(Span pixels, char* to) const {
  const Axis &height = c_.height, &width = c_.width;
  const Filter& f = c_.filter;
  const int64_t tap_bytes = f.inputs * size_of(f.compute);
  for (int64_t i = 0; i < pixels.count; ++i) {
    const int64_t line = (pixels.first + i) / width.output, image = line / height.output;
    const int64_t top = line % height.output * height.stride - height.padding;
    const int64_t left = (pixels.first + i) % width.output * width.stride - width.padding;
    char* tap = to + i * gathered_bytes();
    for (int64_t row = 0; row < c_.depth.kernel * height.kernel; ++row) {
      const int64_t deep = c_.depth.kernel > 1 ? row / height.kernel : 0,
                    down = row - deep * height.kernel;
      const Slice slice(c_, image, deep);
      for (int64_t across = 0; across < width.kernel; ++across, tap += tap_bytes) {
        const int64_t y = top + down * height.dilation, x = left + across * width.dilation;
        if (!slice.is_inside || y < 0 || y >= height.input || x < 0 || x >= width.input) {
          __builtin_memset(tap, 0, tap_bytes);
          continue;
        }
        const int64_t at = slice.offset + y * height.input_stride + x * width.input_stride;
        convert(tap, f.compute, element(c_.input, c_.input_dtype, at), c_.input_dtype, f.inputs,
                f.compute);
      }
    }
  }
}

bool ScaledWindows::fill(Span pixels, char* memory, const char** rows) const {
  const Blocks& blocks = layout_.blocks;
  const int64_t row_bytes = blocks.row_bytes();
  for (int64_t i = 0; i < pixels.count; ++i) rows[i] = memory + i * row_bytes;
  for (int64_t first = 0; first < pixels.count; first += kLanes) {
    const Span some = {pixels.first + first, min(kLanes, pixels.count - first)};
    Rows from = {memory + gathered_offset_, c_.filter.compute,
                 gathered_bytes() / size_of(c_.filter.compute)};
    if (in_place_) {
      const int64_t stride = c_.width.input_stride;
      from = {element(c_.input, c_.input_dtype, some.first * stride), c_.input_dtype, stride};
    } else {
      gather(some, memory + gathered_offset_);
    }
    for (int64_t block = 0; block < blocks.count; ++block) {
      const auto [k, length] = blocks[block];
      const ScaledRows to = {memory + first * row_bytes + 2 * k, row_bytes,
                             const_cast<float*>(scales(memory, block)) + first};
      if (!scale_rows({element(from, 0, k), from.dtype, from.stride}, some.count, length,
                      layout_.balance(c_.scaled) + k, to)) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
