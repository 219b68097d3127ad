// The piece of a convolution's input that one block of output pixels reads.
//
// A patch is a small copy with the zero padding written out and the elements in the tile's dtype.
// Every tap of every pixel then lies at the same offset from that pixel's first tap, so tiles need
// no edge cases. A convolution that needs neither padding nor conversion reads its input in place.
#pragma once

#include "cpu/kernels/conv/geometry.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

// Output pixels that are consecutive in memory: whole images, whole rows, or part of one row.
struct Block {
  Span images;
  Span rows;
  Span columns;
};

class Patch {
 public:
  // For blocks no larger than `largest` on any axis. With `skips_padding`, taps that lie outside
  // the input are never read.
  Patch(const Convolution& convolution, const Block& largest, bool skips_padding);

  int64_t bytes() const;

  // Copies what `block` reads of `group`, if need be, and points `pixels` at each first tap.
  void fill(const Block& block, int64_t group, char* memory, const char** pixels) const;

  // Lists where a pixel's steps lie, in packed order. Writes at most `steps.count` runs.
  int64_t runs(Span steps, Run* runs) const;

 private:
  // One axis of the patch. Where strides or dilation would leave most positions unread, it is
  // `sparse` and holds each output's taps side by side instead.
  struct Layout {
    bool sparse;
    int64_t positions;
    int64_t output_bytes;
    int64_t tap_bytes;
    int64_t position_bytes;
  };

  static Layout lay_out(const Axis& axis, int64_t outputs, int64_t position_bytes);
  void fill_slice(const char* input, const Block& block, char* to) const;
  void fill_row(const char* input, Span columns, char* to) const;

  const Convolution& c_;
  Dtype dtype_;
  int64_t pixel_bytes_;
  bool in_place_;
  Layout across_;
  Layout down_;
  int64_t slice_bytes_;  // between two taps along the depth
  int64_t image_bytes_ = 0;
  int64_t images_;
};

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
