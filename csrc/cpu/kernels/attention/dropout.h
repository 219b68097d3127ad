// Which of attention's weights a dropout keeps, for a vector of queries, key after key.
#pragma once

#include "cpu/attention.h"
#include "cpu/kernels/isa/partition.h"
#include "cpu/kernels/isa/simd.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

class KeptWeights {
 public:
  // `head` counts through the batch.
  KeptWeights(const Attention& a, int64_t head, int64_t query, int64_t key)
      : a_(a), head_(head), query_(query), key_(key) {}

  // All ones in the lanes that keep the next key.
  INTEL_EXT_INLINE Ints next() {
    if (left_-- == 0) fetch();
    const Ints kept = (Ints)(words_ << 31) >> 31;
    words_ >>= 1;
    return kept;
  }

 private:
  INTEL_EXT_INLINE void fetch() {
    uint32_t words[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      const int64_t bit = (head_ * a_.queries + min(query_ + i, a_.queries - 1)) * a_.keys + key_;
      uint64_t window;
      __builtin_memcpy(&window, a_.kept + (bit >> 3), sizeof window);
      words[i] = window >> (bit & 7);
    }
    __builtin_memcpy(&words_, words, sizeof words);
    key_ += 32;
    left_ = 31;
  }

  const Attention& a_;
  const int64_t head_, query_;
  int64_t key_, left_ = 0;
  Bits words_ = {};
};

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
