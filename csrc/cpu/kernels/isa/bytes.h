// Bytes in vectors: loads, stores, and sums of products of four to a lane.
#pragma once

#include "cpu/kernels/isa/elements.h"
#include "cpu/quantized.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
typedef int16_t Shorts __attribute__((vector_size(kVectorBytes)));

// Of one quad of a quantized weight's panel.
inline constexpr int kPanelVectors = kPanelOutputs / kLanes;
inline constexpr int64_t kQuadBytes = 4 * kPanelOutputs;

#if INTEL_EXT_AVX2 || INTEL_EXT_AVX512
inline constexpr bool kHasPairProducts = true;
#else
inline constexpr bool kHasPairProducts = false;
#endif

// NEON's dot product of bytes, which only some of Arm's CPUs have.
#if defined(__aarch64__)
inline constexpr bool kHasDots = true;
#else
inline constexpr bool kHasDots = false;
#endif

// Whether to use `add_quads`. Where no CPU has an instruction for it, its portable form stands in.
inline bool uses_quads() { return !(kHasPairProducts || kHasDots) || has_vnni(kLanes == 16); }

INTEL_EXT_INLINE Ints load_ints(const void* from) { return (Ints)load(from); }

INTEL_EXT_INLINE Ints broadcast_quad(const void* from) {
  int32_t quad;
  __builtin_memcpy(&quad, from, sizeof quad);
  return quad - Ints{};
}

// Also keeps the compiler from reordering a chain of sums, which would spill them.
INTEL_EXT_INLINE Ints pinned(Ints x) {
#if INTEL_EXT_AVX2
  asm("" : "+x"(x));
#elif INTEL_EXT_AVX512
  asm("" : "+v"(x));
#endif
  return x;
}

INTEL_EXT_INLINE Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }

// To the nearest, and ties to even. For magnitudes below 2^22.
INTEL_EXT_INLINE Ints to_nearest(Vec x) {
#if INTEL_EXT_AVX512
  return (Ints)_mm512_cvtps_epi32(x);
#elif INTEL_EXT_AVX2
  return (Ints)_mm256_cvtps_epi32(x);
#else
  return (Ints)((Bits)(x + 0x1.8p23f) - (Bits)splat(0x1.8p23f));
#endif
}

INTEL_EXT_INLINE Vec load_bytes(const uint8_t* from, int64_t count = kLanes) {
  Bytes bytes = {};
  if (count >= kLanes) {
    __builtin_memcpy(&bytes, from, kLanes);
  } else {
    for (int i = 0; i < count; ++i) bytes[i] = from[i];
  }
#if INTEL_EXT_AVX512
  return to_floats((Ints)_mm512_cvtepu8_epi32((__m128i)bytes));
#elif INTEL_EXT_AVX2
  return to_floats((Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)bytes)));
#else
  return to_floats(__builtin_convertvector(bytes, Ints));
#endif
}

// Each lane must fit a byte, which is signed if `kSigned`.
template <bool kSigned = false>
INTEL_EXT_INLINE void store_bytes(void* to, Ints x, int64_t count = kLanes) {
#if INTEL_EXT_AVX2
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  const __m128i bytes =
      kSigned ? _mm_packs_epi16(shorts, shorts) : _mm_packus_epi16(shorts, shorts);
#elif INTEL_EXT_AVX512
  const __m128i bytes = _mm512_cvtepi32_epi8((__m512i)x);
#else
  const Bytes bytes = __builtin_convertvector(x, Bytes);
#endif
  if (count >= kLanes) return (void)__builtin_memcpy(to, &bytes, kLanes);
  const auto copy = bytes;  // only this one needs an address
  __builtin_memcpy(to, &copy, count);
}

// NaN becomes 0.
INTEL_EXT_INLINE Ints to_levels(Vec x, Vec low = Vec{}, Vec high = splat(255)) {
#if INTEL_EXT_AVX2 || INTEL_EXT_AVX512
  return to_nearest(at_most(at_least(low, x), high));
#else
  return to_nearest(at_most(x > low ? x : low, high));
#endif
}

INTEL_EXT_INLINE Ints add_shorts(Ints a, Ints b) { return (Ints)((Shorts)a + (Shorts)b); }

// Each lane's two halves, added.
INTEL_EXT_INLINE Ints widen_pairs(Ints x) {
#if INTEL_EXT_AVX512
  return (Ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1));
#elif INTEL_EXT_AVX2
  return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1));
#else
  return ((Ints)((Bits)x << 16) >> 16) + (x >> 16);
#endif
}

// In each 16 bits, the sum of two products of an unsigned byte of `u` and a signed one of `s`. The
// caller sees to it that the sum fits: the instruction would saturate.
INTEL_EXT_INLINE Ints pair_products(Ints u, Ints s) {
#if INTEL_EXT_AVX512
  return (Ints)_mm512_maddubs_epi16((__m512i)u, (__m512i)s);
#elif INTEL_EXT_AVX2
  return (Ints)_mm256_maddubs_epi16((__m256i)u, (__m256i)s);
#else
  const Shorts low = (Shorts)((Bits)s << 8) >> 8, high = (Shorts)s >> 8;
  return (Ints)(((Shorts)u & 0xff) * low + ((Shorts)u >> 8 & 0xff) * high);
#endif
}

// In each lane, the sum of four such products, exactly: no pair has more than one.
INTEL_EXT_INLINE Ints quad_products(Ints u, Ints s) {
  return widen_pairs(pair_products(u & 0x00ff00ff, s)) +
         widen_pairs(pair_products(u & ~0x00ff00ff, s));
}

// VNNI, or NEON's dot product. As assembly it needs no compiler flag, and so no target of its own.
template <bool kBelow128 = false>
INTEL_EXT_INLINE Ints add_quads(Ints sum, Ints u, Ints s) {
#if INTEL_EXT_AVX512
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(u), "v"(s));
#elif INTEL_EXT_AVX2
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(u), "x"(s));
#elif defined(__aarch64__)
  // It takes signed bytes, and so u as (u - 128) - -128.
  const auto add_dots = [](Ints total, Ints a, Ints b) INTEL_EXT_ALWAYS {
#if defined(__ARM_FEATURE_DOTPROD)  // `.arch` lasts, and would lower what the build asked for
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(total) : "w"(a), "w"(b));
#else
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(total) : "w"(a), "w"(b));
#endif
    return total;
  };
  const Ints lowest = (Ints)(Bits{} + 0x80808080);
  sum =
      kBelow128 ? add_dots(sum, u, s) : add_dots(sum, u ^ lowest, s) - add_dots(Ints{}, lowest, s);
#else
  sum += quad_products(u, s);
#endif
  return sum;
}

// sum + a.low * b.low + a.high * b.high, where each lane holds two signed 16-bit values.
template <bool kVnni>
INTEL_EXT_INLINE Ints add_short_products(Ints sum, Ints a, Ints b) {
#if INTEL_EXT_AVX512
  if (!kVnni) return sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif INTEL_EXT_AVX2
  if (kVnni) {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  } else {
    // Left to itself, the compiler adds into the product's register and copies that back.
    asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
  }
#else
  sum += ((Ints)((Bits)a << 16) >> 16) * ((Ints)((Bits)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
  return sum;
}

// The lanes of `low` and then of `high`, each of which must fit, as 16-bit values.
INTEL_EXT_INLINE Ints to_shorts(Ints low, Ints high) {
#if INTEL_EXT_AVX512
  return (Ints)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7),
                                        _mm512_packs_epi32((__m512i)low, (__m512i)high));
#elif INTEL_EXT_AVX2
  return (Ints)_mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)low, (__m256i)high), 0xd8);
#else
  const Halves halves[2] = {narrow((Bits)low & 0xffff), narrow((Bits)high & 0xffff)};
  return load_ints(halves);
#endif
}

// Of floats that are not negative. NaN is the largest.
template <int kBit = kLanes / 2>
INTEL_EXT_INLINE float largest_lane(Vec x) {
  Vec other = x;
  trade_lanes<kBit>(x, other);
  x = (Vec)((Ints)x > (Ints)other ? (Ints)x : (Ints)other);
  if constexpr (kBit > 1) return largest_lane<kBit / 2>(x);
  return x[0];
}

// The inverse of a scale below this could overflow.
inline constexpr float kLeastScale = 1e-36f;

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
