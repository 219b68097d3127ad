// The state of torch's generator on the CPU, and the masks that are drawn from it.
#pragma once

#include "cpu/kernels.h"

namespace intel_ext::cpu {

// Matsumoto and Nishimura's MT19937.
struct Twister {
  static constexpr int kWords = 624;
  uint32_t words[kWords];
  int next;  // the word to be drawn next; kWords if all are used up
};

// Of a mask of so many bits, lowest first, with what kernels may touch past its end.
constexpr int64_t mask_bytes(int64_t count) { return (count / 64 + 2) * 8; }

// out = input * (kept ? factor : 0). A null input stands for ones.
struct Dropout {
  const void* input;
  void* out;
  Dtype dtype;
  int64_t count;
  const uint8_t* kept;
  float factor;
};

}  // namespace intel_ext::cpu
