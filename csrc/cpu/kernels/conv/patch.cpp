#include "cpu/kernels/conv/patch.h"

#include "cpu/kernels/isa/copy.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

int64_t reach(const Axis& a, int64_t outputs) {
  return (outputs - 1) * a.stride + (a.kernel - 1) * a.dilation + 1;
}

bool reads_padding(const Axis& a) { return a.padding > 0 || reach(a, a.output) > a.input; }

int64_t input_position(const Axis& a, bool sparse, int64_t first_output, int64_t position) {
  if (!sparse) return first_output * a.stride - a.padding + position;
  return (first_output + position / a.kernel) * a.stride - a.padding +
         position % a.kernel * a.dilation;
}

}  // namespace

Patch::Layout Patch::lay_out(const Axis& a, int64_t outputs, int64_t bytes) {
  if (outputs * a.kernel < reach(a, outputs)) {
    return {true, outputs * a.kernel, a.kernel * bytes, bytes, bytes};
  }
  return {false, reach(a, outputs), a.stride * bytes, a.dilation * bytes, bytes};
}

Patch::Patch(const Convolution& c, const Block& largest, bool skips_padding)
    : c_(c),
      dtype_(operand_dtype(c.filter.compute)),
      pixel_bytes_(steps_for(c.filter.inputs, c.filter.compute) * kStepBytes),
      in_place_(c.input_dtype == dtype_ && c.filter.compute == dtype_ &&
                pixel_bytes_ == c.filter.inputs * size_of(dtype_) &&
                (skips_padding ||
                 !(reads_padding(c.depth) || reads_padding(c.height) || reads_padding(c.width)))),
      images_(largest.images.count) {
  if (in_place_) {
    const auto as_given = [&](const Axis& a) {
      const int64_t bytes = a.input_stride * size_of(dtype_);
      return Layout{false, a.input, a.stride * bytes, a.dilation * bytes, bytes};
    };
    across_ = as_given(c.width);
    down_ = as_given(c.height);
    slice_bytes_ = as_given(c.depth).tap_bytes;
  } else {
    across_ = lay_out(c.width, largest.columns.count, pixel_bytes_);
    down_ = lay_out(c.height, largest.rows.count, across_.positions * pixel_bytes_);
    slice_bytes_ = down_.positions * down_.position_bytes;
    image_bytes_ = c.depth.kernel * slice_bytes_;
  }
}

int64_t Patch::bytes() const { return in_place_ ? 0 : images_ * image_bytes_; }

void Patch::fill_row(const char* input, Span columns, char* to) const {
  const Axis& a = c_.width;
  const int64_t channels = c_.filter.inputs;
  const bool half_pair = channels * size_of(dtype_) != pixel_bytes_;
  // Positions `to_step` apart in the patch and `step` apart in the input, from `first` on.
  const auto copy = [&](char* target, int64_t to_step, int64_t first, int64_t step, int64_t count) {
    const int64_t begin = first >= 0 ? 0 : min(count, ceil_div(-first, step));
    const int64_t end = clamp(ceil_div(max(0, a.input - first), step), begin, count);
    const int64_t to_bytes = to_step * pixel_bytes_;
    const auto zero = [&](int64_t from, int64_t until) {
      if (to_step == 1)
        return (void)__builtin_memset(target + from * to_bytes, 0, (until - from) * to_bytes);
      for (int64_t i = from; i < until; ++i)
        __builtin_memset(target + i * to_bytes, 0, pixel_bytes_);
    };
    zero(0, half_pair ? end : begin);
    zero(end, count);
    if (begin == end) return;
    convert_rows({target + begin * to_bytes, dtype_, to_bytes / size_of(dtype_)},
                 {element(input, c_.input_dtype, (first + begin * step) * a.input_stride),
                  c_.input_dtype, step * a.input_stride},
                 end - begin, channels, c_.filter.compute);
  };
  const int64_t first = columns.first * a.stride - a.padding;
  if (!across_.sparse) return copy(to, 1, first, 1, reach(a, columns.count));
  for (int64_t tap = 0; tap < a.kernel; ++tap) {
    copy(to + tap * pixel_bytes_, a.kernel, first + tap * a.dilation, a.stride, columns.count);
  }
}

// `input` is null for a slice of padding.
void Patch::fill_slice(const char* input, const Block& block, char* to) const {
  const Axis& a = c_.height;
  const int64_t rows = down_.sparse ? block.rows.count * a.kernel : reach(a, block.rows.count);
  for (int64_t position = 0; position < rows; ++position, to += down_.position_bytes) {
    const int64_t y = input_position(a, down_.sparse, block.rows.first, position);
    if (!input || y < 0 || y >= a.input) {
      __builtin_memset(to, 0, down_.position_bytes);
    } else {
      fill_row(element(input, c_.input_dtype, y * a.input_stride), block.columns, to);
    }
  }
}

void Patch::fill(const Block& block, int64_t group, char* memory, const char** pixels) const {
  const char* input = element(c_.input, c_.input_dtype, group * c_.filter.inputs);
  for (int64_t i = 0; i < block.images.count; ++i) {
    const int64_t image = block.images.first + i;
    const char* origin = memory + i * image_bytes_;
    if (in_place_) {
      origin = element(input, dtype_, Slice(c_, image, 0).offset) +
               block.rows.first * down_.output_bytes - c_.height.padding * down_.position_bytes +
               block.columns.first * across_.output_bytes -
               c_.width.padding * across_.position_bytes;
    }
    for (int64_t tap = 0; tap < c_.depth.kernel && !in_place_; ++tap) {
      const Slice slice(c_, image, tap);
      fill_slice(slice.is_inside ? element(input, c_.input_dtype, slice.offset) : nullptr, block,
                 memory + i * image_bytes_ + tap * slice_bytes_);
    }
    for (int64_t y = 0; y < block.rows.count; ++y) {
      const char* row = origin + y * down_.output_bytes;
      for (int64_t x = 0; x < block.columns.count; ++x) *pixels++ = row + x * across_.output_bytes;
    }
  }
}

int64_t Patch::runs(Span steps, Run* runs) const {
  const int64_t tap_steps = pixel_bytes_ / kStepBytes;
  int64_t count = 0;
  for (int64_t step = steps.first, end = steps.first + steps.count; step < end;) {
    const int64_t tap = step / tap_steps;
    const int64_t within = step % tap_steps;
    const int64_t line = tap / c_.width.kernel;
    const Run run = {line / c_.height.kernel * slice_bytes_ +
                         line % c_.height.kernel * down_.tap_bytes +
                         tap % c_.width.kernel * across_.tap_bytes + within * kStepBytes,
                     min(tap_steps - within, end - step)};
    if (count > 0 && runs[count - 1].offset + runs[count - 1].steps * kStepBytes == run.offset) {
      runs[count - 1].steps += run.steps;
    } else {
      runs[count++] = run;
    }
    step += run.steps;
  }
  return count;
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
