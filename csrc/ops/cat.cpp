// Concatenation. A convolution that only the `cat` reads writes its own channels of the result.

#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>

#include <cstring>

#include "ops/checks.h"
#include "ops/cpu_ops.h"
#include "ops/host.h"
#include "ops/layout.h"
#include "ops/plain_calls.h"

namespace intel_ext::ops {
namespace {

constexpr int64_t kLongestLoneRow = 256 << 10;  // bytes

// A piece is copied as rows: its pixels, or all that lies from the axis on. Lengths are bytes.
struct PieceCopy {
  const char* from;
  int64_t stride, length;
  int64_t place;  // in a row of the result
};

class Concatenation {
 public:
  Concatenation(int64_t axis, bool is_channels_last)
      : axis_(axis), is_channels_last_(is_channels_last) {}

  // Each returns false for a piece that stock would promote, refuse or lay out otherwise.
  bool leave_room(at::IntArrayRef sizes, at::ScalarType dtype) {
    const int64_t rank = sizes.size();
    if (sizes_.empty()) {
      if (axis_ < -rank || axis_ >= rank || is_promoted(dtype)) return false;
      axis_ += axis_ < 0 ? rank : 0;
      sizes_ = sizes;
      sizes_[axis_] = 0;
      dtype_ = dtype;
    }
    if (dtype != dtype_ || sizes.size() != sizes_.size() ||
        (is_channels_last_ && (rank != 4 || axis_ != 1)))
      return false;
    for (int64_t i = 0; i < rank; ++i) {
      if (sizes[i] == 0 || (i != axis_ && sizes[i] != sizes_[i])) return false;
    }
    sizes_[axis_] += sizes[axis_];
    return true;
  }

  bool add(const at::Tensor& t) {
    if (looks_channels_last(t) != is_channels_last_ || !leave_room(t.sizes(), t.scalar_type()))
      return false;
    const int64_t length = t.size(axis_) * unit_bytes();
    copies_.push_back({static_cast<const char*>(t.const_data_ptr()),
                       is_channels_last_ ? t.stride(3) * t.element_size() : length, length,
                       length_so_far() * unit_bytes() - length});
    if (!is_channels_last_) return t.is_contiguous();
    return t.stride(1) == 1 && t.stride(2) == t.size(3) * t.stride(3) &&
           (t.size(0) == 1 || t.stride(0) == t.size(2) * t.stride(2));
  }

  int64_t length_so_far() const { return sizes_.empty() ? 0 : sizes_[axis_]; }

  // With the copies made.
  at::Tensor result(Emitter& emit) const {
    at::Tensor out =
        is_channels_last_ ? empty_channels_last(sizes_, dtype_, emit) : emit.result(sizes_, dtype_);
    if (copies_.empty()) return out;
    const int64_t length = length_so_far() * unit_bytes(), rows = out.nbytes() / length;
    emit.launch([copies = copies_, to = static_cast<char*>(out.mutable_data_ptr()), length, rows] {
      share_bytes(rows * length, [&](int64_t at, int64_t end) {
        for (int64_t row = at / length; row < end / length; ++row) {
          for (const PieceCopy& c : copies)
            std::memcpy(to + row * length + c.place, c.from + row * c.stride, c.length);
        }
      });
    });
    return out;
  }

  // Stock shares out even one row among its threads.
  bool has_rows_enough() const {
    const int64_t length = length_so_far() * unit_bytes();
    return length <= kLongestLoneRow ||
           c10::multiply_integers(sizes_) * int64_t(c10::elementSize(dtype_)) / length >=
               at::get_num_threads();
  }

 private:
  static bool is_promoted(at::ScalarType dtype) {
    return at::autocast::is_autocast_enabled(at::kCPU) && c10::isFloatingType(dtype) &&
           dtype != at::kFloat && dtype != at::autocast::get_autocast_dtype(at::kCPU);
  }

  // Of one step along the axis.
  int64_t unit_bytes() const {
    return c10::elementSize(dtype_) *
           (is_channels_last_ ? 1
                              : c10::multiply_integers(at::IntArrayRef(sizes_).slice(axis_ + 1)));
  }

  int64_t axis_;
  const bool is_channels_last_;
  at::DimVector sizes_;
  at::ScalarType dtype_ = at::kFloat;
  std::vector<PieceCopy> copies_;
};

OptionalTensor cat(Emitter& emit, std::vector<at::Tensor> pieces, int64_t axis) {
  if (pieces.empty()) return {};
  Concatenation whole(axis, looks_channels_last(pieces[0]));
  if (!std::ranges::all_of(pieces, [&](const at::Tensor& t) { return whole.add(t); }) ||
      !whole.has_rows_enough())
    return {};
  INTEL_EXT_RECORD("copy_pieces");
  return whole.result(emit);
}

// Takes the axis and then each piece: a tensor, or None and a convolution's arguments. Returns the
// whole, and a stand-in for each convolution's result.
bool cat_in_place(Emitter& emit, Stack& stack) {
  struct Writer {
    c10::ArrayRef<c10::IValue> arguments;
    int64_t first, channels;
  };
  std::vector<Writer> writers;
  Concatenation whole(stack[0].toInt(), /*is_channels_last=*/true);
  for (size_t i = 1; i < stack.size(); ++i) {
    if (stack[i].isTensor()) {
      if (!whole.add(stack[i].toTensor())) return false;
      continue;
    }
    const auto arguments = c10::ArrayRef(stack).slice(i + 1, kConvolutionArguments);
    const auto leave_room = [&](const Layer& layer, const Geometry& geometry) {
      const auto sizes = sizes_on_our_kernel(layer, geometry);
      if (sizes) writers.push_back({arguments, whole.length_so_far(), (*sizes)[1]});
      return sizes && whole.leave_room(*sizes, layer.result_dtype());
    };
    if (!with_convolution(emit, arguments, leave_room)) return false;
    i += kConvolutionArguments;
  }
  const at::Tensor out = whole.result(emit);
  Stack results = {out};
  for (const Writer& w : writers) {
    INTEL_EXT_RECORD_LAYER(kConvolution, w.arguments);
    const at::Tensor piece = out.narrow(1, w.first, w.channels);
    with_convolution(emit, w.arguments, [&](const Layer& layer, const Geometry& geometry) {
      return convolve_into(piece, layer, geometry, emit), true;
    });
    results.push_back(
        out.as_strided(piece.sizes(), c10::get_channels_last_strides_2d(piece.sizes())));
  }
  stack = std::move(results);
  return true;
}

const Row kCatRows[] = {{"aten::cat", cat}, {"program::cat_in_place", Emit(cat_in_place)}};

}  // namespace
}  // namespace intel_ext::ops
