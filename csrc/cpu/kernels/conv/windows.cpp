#include "cpu/kernels/conv/windows.h"

#include "cpu/kernels/conv/geometry.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// Columns that are adjacent in the input too: within one tap, or one row of undilated taps.
struct Segment {
  int64_t to;
  int64_t count;
  int64_t y;
  int64_t x;  // in elements along the input's row
};

template <Dtype kDtype, class Vector>
void gather_as(const Convolution& c, const Corner* corners, int64_t pixels, const Segment* segments,
               const Segment* end, char* to, int64_t width) {
  const int64_t channels = c.filter.inputs, height = c.height.input;
  const int64_t row_length = c.width.input * channels;
  const char* const input = static_cast<const char*>(c.input);
  for (const Corner* at = corners; at < corners + pixels; ++at, to += width * size_of(kDtype)) {
    // Each segment overwrites what the one before it wrote past its end.
    for (const Segment* s = segments; s < end; ++s) {
      const int64_t y = at->y + s->y, x = at->x * channels + s->x, count = s->count;
      const int64_t from = at->offset + s->y * row_length + s->x;
      char* target = element(to, kDtype, s->to);
      const bool has_row = y >= 0 && y < height;
      if (has_row && x >= 0 && x + count <= row_length) {
        for (int64_t j = 0; j < count; j += kLanes) {
          write(element(target, kDtype, j),
                read<Vector>(element(input, kDtype, from + j), count - j), kLanes);
        }
        continue;
      }
      for (int64_t j = 0; j < count; j += kLanes)
        write(element(target, kDtype, j), Vector{}, kLanes);
      for (int64_t j = max(0, -x); has_row && j < min(count, row_length - x); ++j) {
        __builtin_memcpy(element(target, kDtype, j), element(input, kDtype, from + j),
                         size_of(kDtype));
      }
    }
  }
}

}  // namespace

void find_corners(const Convolution& c, Span pixels, Corner* corners) {
  int64_t column = pixels.first % c.width.output;
  int64_t row = pixels.first / c.width.output % c.height.output;
  int64_t image = pixels.first / (c.width.output * c.height.output);
  Slice slice(c, image, 0);
  for (int64_t i = 0; i < pixels.count; ++i) {
    const int64_t y = row * c.height.stride - c.height.padding;
    const int64_t x = column * c.width.stride - c.width.padding;
    // No tap of a slice of padding finds a row.
    corners[i] = {slice.offset + (y * c.width.input + x) * c.filter.inputs,
                  slice.is_inside ? y : c.height.input, x};
    if (++column < c.width.output) continue;
    column = 0;
    if (++row < c.height.output) continue;
    row = 0;
    slice = Slice(c, ++image, 0);
  }
}

void gather_windows(const Convolution& c, const Corner* corners, int64_t pixels, Span columns,
                    void* to, int64_t width) {
  const int64_t channels = c.filter.inputs, row = c.width.kernel * channels;
  const int64_t run = c.width.dilation == 1 ? row : channels;
  Segment segments[kMaxVectors * kLanes];
  Segment* end = segments;
  for (int64_t done = 0; done < columns.count; done += end++->count) {
    const int64_t column = columns.first + done;
    *end = {done, min(columns.count - done, run - column % run), column / row * c.height.dilation,
            column % row / channels * c.width.dilation * channels + column % channels};
  }
  const auto gather =
      c.input_dtype == Dtype::f32 ? gather_as<Dtype::f32, Vec> : gather_as<Dtype::bf16, Halves>;
  gather(c, corners, pixels, segments, end, static_cast<char*>(to), width);
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
