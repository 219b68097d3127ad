// The very draws of stock's `bernoulli_` and `multinomial`, a vector at a time.
//
// Each takes two words of the generator, high and then low. Their last 53 bits are its fraction.

#include "cpu/kernels/isa/elements.h"
#include "cpu/kernels/isa/partition.h"
#include "cpu/random.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

constexpr int kWords = Twister::kWords;
constexpr int kFar = 397;
constexpr int64_t kDraws = 1024;  // at once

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

// They are not yet tempered.
void take_words(Twister& twister, uint32_t* to, int64_t count) {
  for (int64_t have = 0; have < count;) {
    if (twister.next == kWords) {
      renew(twister.words);
      twister.next = 0;
    }
    const int64_t taken = min(count - have, kWords - twister.next);
    __builtin_memcpy(to + have, twister.words + twister.next, taken * sizeof(uint32_t));
    have += taken;
    twister.next += taken;
  }
}

template <class Words>
INTEL_EXT_INLINE Words tempered(Words y) {
  y ^= y >> 11;
  y ^= (y << 7) & 0x9d2c5680;
  y ^= (y << 15) & 0xefc60000;
  return y ^ (y >> 18);
}

#define INTEL_EXT_EVEN(i) 2 * i
#define INTEL_EXT_ODD(i) 2 * i + 1

}  // namespace

// A draw succeeds if its fraction is below the probability.
void bernoulli(Twister& twister, double probability, uint8_t* bits, int64_t count) {
  // The least whole number that is not below probability * 2^53.
  const double scaled = probability * 0x1p53;
  const uint64_t bound = uint64_t(scaled) + (double(uint64_t(scaled)) < scaled);
  const int32_t high_bound = bound >> 32;
  const uint32_t low_bound = bound;
  uint32_t drawn[2 * kDraws] = {};
  for (int64_t first = 0; first < count; first += kDraws) {
    const int64_t draws = min(kDraws, count - first);
    take_words(twister, drawn, 2 * draws);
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

// Stock divides each probability by an exponential draw, and takes the highest. That draw is at
// least its fraction, so few need their logarithm.
int64_t multinomial(Twister& twister, const float* probabilities, int64_t count) {
  uint32_t drawn[2 * kDraws] = {};
  int64_t chosen = 0;
  float best = 0;
  for (int64_t first = 0; first < count; first += kDraws) {
    const int64_t draws = min(kDraws, count - first);
    take_words(twister, drawn, 2 * draws);
    for (int64_t start = 0; start < draws; start += kLanes) {
      const uint32_t* from = drawn + 2 * start;
      const Vec p = load(probabilities + first + start, Dtype::f32, draws - start);
      const Bits a = words_at(from), b = words_at(from + kLanes);
      const Ints high = (Ints)(tempered(INTEL_EXT_SHUFFLE(a, b, INTEL_EXT_EVEN)) & 0x1fffff);
      const Ints may_win = p > __builtin_convertvector(high, Vec) * (best * 0.99f * 0x1p-21f);
      for (uint32_t lanes = lane_bits(may_win); lanes; lanes &= lanes - 1) {
        const int i = __builtin_ctz(lanes);
        const double fraction = (int64_t{high[i]} << 32 | tempered(from[2 * i + 1])) * 0x1p-53;
        const float ratio = p[i] / float(-__builtin_log1p(-fraction));
        if (ratio > best) best = ratio, chosen = first + start + i;
      }
    }
  }
  return chosen;
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
