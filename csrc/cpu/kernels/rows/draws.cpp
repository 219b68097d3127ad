// The very draws of stock's `bernoulli_`, a vector at a time.
//
// Each takes two words of the generator, high and then low, and succeeds if their last 53 bits, as
// a fraction, are below the probability.

#include "cpu/kernels/isa/elements.h"
#include "cpu/kernels/isa/partition.h"
#include "cpu/random.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

constexpr int kWords = Twister::kWords;
constexpr int kFar = 397;

INTEL_EXT_INLINE Bits words_at(const uint32_t* from) { return (Bits)load(from); }

template <class Words>
INTEL_EXT_INLINE Words twisted(Words own, Words next, Words far) {
  const Words joined = (own & 0x80000000) | (next & 0x7fffffff);
  return far ^ (joined >> 1) ^ (-(next & 1) & 0x9908b0df);
}

// A word depends on none of the 226 before it, so a vector of them can be made at once.
void renew(uint32_t* w) {
  const auto stretch = [&](int i, int end, int far) INTEL_EXT_ALWAYS {
    for (; i + kLanes <= end; i += kLanes) {
      store(w + i, (Vec)twisted(words_at(w + i), words_at(w + i + 1), words_at(w + i + far)));
    }
    for (; i < end; ++i) w[i] = twisted(w[i], w[i + 1], w[i + far]);
  };
  stretch(0, kWords - kFar, kFar);
  stretch(kWords - kFar, kWords - 1, kFar - kWords);
  w[kWords - 1] = twisted(w[kWords - 1], w[0], w[kFar - 1]);
}

INTEL_EXT_INLINE Bits tempered(Bits y) {
  y ^= y >> 11;
  y ^= (y << 7) & 0x9d2c5680;
  y ^= (y << 15) & 0xefc60000;
  return y ^ (y >> 18);
}

#define INTEL_EXT_EVEN(i) 2 * i
#define INTEL_EXT_ODD(i) 2 * i + 1

}  // namespace

void bernoulli(Twister& twister, double probability, uint8_t* bits, int64_t count) {
  // The least whole number that is not below probability * 2^53.
  const double scaled = probability * 0x1p53;
  const uint64_t bound = uint64_t(scaled) + (double(uint64_t(scaled)) < scaled);
  const int32_t high_bound = bound >> 32;
  const uint32_t low_bound = bound;
  constexpr int64_t kDraws = 1024;
  uint32_t drawn[2 * kDraws] = {};
  for (int64_t first = 0; first < count; first += kDraws) {
    const int64_t draws = min(kDraws, count - first);
    for (int64_t have = 0; have < 2 * draws;) {
      if (twister.next == kWords) {
        renew(twister.words);
        twister.next = 0;
      }
      const int64_t taken = min(2 * draws - have, kWords - twister.next);
      __builtin_memcpy(drawn + have, twister.words + twister.next, taken * sizeof(uint32_t));
      have += taken;
      twister.next += taken;
    }
    for (int64_t start = 0; start < draws; start += 64, bits += 8) {
      uint64_t word = 0;
      INTEL_EXT_UNROLL
      for (int i = 0; i < 64; i += kLanes) {
        const uint32_t* from = drawn + 2 * (start + i);
        const Bits a = words_at(from), b = words_at(from + kLanes);
        const Ints high = (Ints)(tempered(INTEL_EXT_SHUFFLE(a, b, INTEL_EXT_EVEN)) & 0x1fffff);
        Ints succeeds = high < high_bound;
        if (__builtin_expect(any_lane(high == high_bound), 0))
          succeeds |=
              (high == high_bound) & (tempered(INTEL_EXT_SHUFFLE(a, b, INTEL_EXT_ODD)) < low_bound);
        word |= uint64_t(lane_bits(succeeds)) << i;
      }
      __builtin_memcpy(bits, &word, sizeof word);
    }
  }
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
