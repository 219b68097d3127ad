// What stands for a patch where products are of 16-bit integers: each output pixel's whole window,
// as a scaled row of its own. So an output's error follows only the inputs that it reads.
#pragma once

#include "cpu/kernels/matmul/scaled_weights.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

class ScaledWindows {
 public:
  // For up to `most` pixels at a time.
  ScaledWindows(const Convolution& convolution, int64_t most);

  int64_t bytes() const;

  // Points `rows` at the windows. Returns false if one cannot be scaled.
  bool fill(Span pixels, char* memory, const char** rows) const;

  // One for each pixel.
  const float* scales(const char* memory, int64_t block) const {
    return reinterpret_cast<const float*>(memory + scales_offset_) + block * most_;
  }

 private:
  int64_t gathered_bytes() const;  // of one row
  void gather(Span pixels, char* to) const;

  const Convolution& c_;
  const ScaledPanels layout_;
  const int64_t most_;
  const int64_t gathered_offset_;
  const bool in_place_;
  const int64_t scales_offset_;
};

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
