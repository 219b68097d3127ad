// This target's vector type, and the few operations that need an intrinsic, each beside its
// portable form.
#pragma once

#include <cstdint>

#include "cpu/kernels.h"

#if defined(INTEL_EXT_WIDE)
// For tests: the tiling and bf16 pairs of AVX-512 from portable code, so that any CPU checks them.
#define INTEL_EXT_LANES 16
#elif defined(__AVX512F__)
#define INTEL_EXT_AVX512 1
#define INTEL_EXT_LANES 16
#include <immintrin.h>
#elif defined(__AVX2__)
#define INTEL_EXT_AVX2 1
#define INTEL_EXT_LANES 8
#include <immintrin.h>
#else
#define INTEL_EXT_LANES 4
#endif

#define INTEL_EXT_INLINE inline __attribute__((always_inline))
// The same for a lambda.
#define INTEL_EXT_ALWAYS __attribute__((always_inline))
// A loop over a register tile that stays rolled keeps the whole tile in memory.
#define INTEL_EXT_UNROLL _Pragma("GCC unroll 32")

namespace intel_ext::cpu::INTEL_EXT_TARGET {

inline constexpr int kLanes = INTEL_EXT_LANES;
inline constexpr int kVectorBytes = kLanes * 4;
inline constexpr int kRegisters = kLanes == 16 ? 32 : 16;
#if defined(__AVX512BF16__) || defined(INTEL_EXT_WIDE)
inline constexpr bool kNativeBf16 = true;
#else
inline constexpr bool kNativeBf16 = false;
#endif

typedef float Vec __attribute__((vector_size(kVectorBytes)));
typedef int32_t Ints __attribute__((vector_size(kVectorBytes)));
typedef uint32_t Bits __attribute__((vector_size(kVectorBytes)));
typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));

// x - 0 is x for every x, negative zero included, so the compiler drops the subtraction.
INTEL_EXT_INLINE Vec splat(float x) { return x - Vec{}; }

// Keeps the compiler from loading `x` again for each of its uses.
INTEL_EXT_INLINE Vec in_register(Vec x) {
#if INTEL_EXT_AVX2 || INTEL_EXT_AVX512
  asm("" : "+v"(x));
#endif
  return x;
}

// Both return `x` when it is NaN.
#if INTEL_EXT_AVX512
INTEL_EXT_INLINE Vec at_least(Vec x, Vec low) { return _mm512_max_ps(low, x); }
INTEL_EXT_INLINE Vec at_most(Vec x, Vec high) { return _mm512_min_ps(high, x); }
INTEL_EXT_INLINE Vec square_root(Vec x) { return _mm512_sqrt_ps(x); }
#elif INTEL_EXT_AVX2
INTEL_EXT_INLINE Vec at_least(Vec x, Vec low) { return _mm256_max_ps(low, x); }
INTEL_EXT_INLINE Vec at_most(Vec x, Vec high) { return _mm256_min_ps(high, x); }
INTEL_EXT_INLINE Vec square_root(Vec x) { return _mm256_sqrt_ps(x); }
#else
INTEL_EXT_INLINE Vec at_least(Vec x, Vec low) { return x < low ? low : x; }
INTEL_EXT_INLINE Vec at_most(Vec x, Vec high) { return x > high ? high : x; }
INTEL_EXT_INLINE Vec square_root(Vec x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}
#endif

// The first `count` lanes, fewer than kLanes, touching no memory past them. Other lanes load as 0.
#if INTEL_EXT_AVX512
INTEL_EXT_INLINE __mmask16 first_lanes(int count) { return (1u << count) - 1; }
INTEL_EXT_INLINE void read_lanes(Vec& to, const void* from, int count) {
  to = _mm512_maskz_loadu_ps(first_lanes(count), from);
}
INTEL_EXT_INLINE void read_lanes(Halves& to, const void* from, int count) {
  to = (Halves)_mm256_maskz_loadu_epi16(first_lanes(count), from);
}
INTEL_EXT_INLINE void write_lanes(void* to, Vec from, int count) {
  _mm512_mask_storeu_ps(to, first_lanes(count), from);
}
INTEL_EXT_INLINE void write_lanes(void* to, Halves from, int count) {
  _mm256_mask_storeu_epi16(to, first_lanes(count), (__m256i)from);
}
#else
// Copies of fixed size, one for each bit of `count`, need no call to memcpy.
template <int kSize>
INTEL_EXT_INLINE void copy_lanes(void* to, const void* from, int count) {
  int done = 0;
  INTEL_EXT_UNROLL
  for (int part = kLanes / 2; part > 0; part /= 2) {
    if (!(count & part)) continue;
    __builtin_memcpy((char*)to + done, (const char*)from + done, part * kSize);
    done += part * kSize;
  }
}
template <class Vector>
INTEL_EXT_INLINE void read_lanes(Vector& to, const void* from, int count) {
  Vector lanes = {};
  copy_lanes<sizeof(Vector) / kLanes>(&lanes, from, count);
  to = lanes;
}
#if INTEL_EXT_AVX2
// Masked stores, unlike these loads, are slow on AMD.
INTEL_EXT_INLINE void read_lanes(Vec& to, const void* from, int count) {
  const Ints wanted = Ints{0, 1, 2, 3, 4, 5, 6, 7} < count;
  to = _mm256_maskload_ps(static_cast<const float*>(from), (__m256i)wanted);
}
#endif
template <class Vector>
INTEL_EXT_INLINE void write_lanes(void* to, Vector from, int count) {
  copy_lanes<sizeof(Vector) / kLanes>(to, &from, count);
}
#endif

INTEL_EXT_INLINE Bits zero_extend(Halves x) {
#if INTEL_EXT_AVX512
  return (Bits)_mm512_cvtepu16_epi32((__m256i)x);
#elif INTEL_EXT_AVX2
  return (Bits)_mm256_cvtepu16_epi32((__m128i)x);
#else
  return __builtin_convertvector(x, Bits);
#endif
}

// Each lane must be below 2^16.
INTEL_EXT_INLINE Halves narrow(Bits x) {
#if INTEL_EXT_AVX2
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                  _mm256_extracti128_si256((__m256i)x, 1));
#else
  return __builtin_convertvector(x, Halves);
#endif
}

INTEL_EXT_INLINE Vec from_bf16(Halves x) { return (Vec)(zero_extend(x) << 16); }

INTEL_EXT_INLINE Halves to_bf16(Vec x) {
#if INTEL_EXT_AVX512 && defined(__AVX512BF16__)
  // The instruction takes subnormals, which are class 0x20, for zero.
  if (__builtin_expect(!_mm512_fpclass_ps_mask(x, 0x20), 1)) return (Halves)_mm512_cvtneps_pbh(x);
#endif
  const Bits bits = (Bits)x;
  const Bits nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return narrow(x == x ? nearest_even : Bits{} + 0x7fc0);
}

INTEL_EXT_INLINE Vec from_f16(Halves x) {
#if INTEL_EXT_AVX512
  return _mm512_cvtph_ps((__m256i)x);
#elif INTEL_EXT_AVX2
  return _mm256_cvtph_ps((__m128i)x);
#else
  const Bits bits = zero_extend(x);
  const Bits magnitude = bits & 0x7fff;
  const Bits normal = (magnitude << 13) + ((127 - 15) << 23);
  const Bits subnormal = (Bits)(__builtin_convertvector((Ints)magnitude, Vec) * 0x1p-24f);
  const Bits finite = magnitude < 0x400 ? subnormal : normal;
  return (Vec)((magnitude >= 0x7c00 ? normal | 0x7f800000 : finite) | (bits & 0x8000) << 16);
#endif
}

INTEL_EXT_INLINE Halves to_f16(Vec x) {
#if INTEL_EXT_AVX512
  return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif INTEL_EXT_AVX2
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  const Bits bits = (Bits)x & 0x7fffffff;
  const Vec magnitude = (Vec)bits;
  // Floats near 0.5 are 2^-24 apart, as fp16's subnormals are, so the addition rounds for us.
  const Bits subnormal = (Bits)(magnitude + 0.5f) - (Bits)splat(0.5f);
  const Bits normal = (bits - ((127 - 15) << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  Bits half = magnitude < 0x1p-14f ? subnormal : normal;
  half = magnitude >= 65520.f ? Bits{} + 0x7c00 : half;
  half = x == x ? half : Bits{} + 0x7e00;
  return narrow(half | ((Bits)x >> 16 & 0x8000));
#endif
}

// Of a comparison's result: a bit for each lane.
INTEL_EXT_INLINE uint32_t lane_bits(Ints holds) {
#if INTEL_EXT_AVX512
  return _mm512_movepi32_mask((__m512i)holds);
#elif INTEL_EXT_AVX2
  return _mm256_movemask_ps((__m256)holds);
#else
  uint32_t bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= holds[i] & (1 << i);
  return bits;
#endif
}
INTEL_EXT_INLINE bool any_lane(Ints holds) { return lane_bits(holds) != 0; }

// x[index[i]] in each lane i.
INTEL_EXT_INLINE Vec pick_lanes(Vec x, Ints index) {
#if INTEL_EXT_AVX512
  return _mm512_permutexvar_ps((__m512i)index, x);
#elif INTEL_EXT_AVX2
  return _mm256_permutevar8x32_ps(x, (__m256i)index);
#else
  Vec picked = {};
  for (int i = 0; i < kLanes; ++i) picked[i] = x[index[i]];
  return picked;
#endif
}

// sum + a.low * b.low + a.high * b.high, where each lane of `a` and `b` holds two bf16 values.
INTEL_EXT_INLINE Vec add_pair_products(Vec sum, Vec a, Vec b) {
#if INTEL_EXT_AVX512 && defined(__AVX512BF16__) && defined(__clang__)
  // Clang 16 crashes on the intrinsic.
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif INTEL_EXT_AVX512 && defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
  return sum + (Vec)((Bits)a << 16) * (Vec)((Bits)b << 16) +
         (Vec)((Bits)a & 0xffff0000) * (Vec)((Bits)b & 0xffff0000);
#endif
}

#if INTEL_EXT_LANES == 16
#define INTEL_EXT_EACH_LANE(f)                                                                   \
  f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), \
      f(15)
#elif INTEL_EXT_LANES == 8
#define INTEL_EXT_EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define INTEL_EXT_EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

INTEL_EXT_INLINE Ints lane_numbers() {
#define INTEL_EXT_SAME(i) i
  return Ints{INTEL_EXT_EACH_LANE(INTEL_EXT_SAME)};
#undef INTEL_EXT_SAME
}

#if defined(__clang__)
#define INTEL_EXT_SHUFFLE(a, b, f) __builtin_shufflevector(a, b, INTEL_EXT_EACH_LANE(f))
#else
#define INTEL_EXT_SHUFFLE(a, b, f) __builtin_shuffle(a, b, Ints{INTEL_EXT_EACH_LANE(f)})
#endif

// Trades the lanes of `a` whose index has `kBit` set for the lanes of `b` whose index has not.
template <int kBit>
INTEL_EXT_INLINE void trade_lanes(Vec& a, Vec& b) {
#if INTEL_EXT_AVX2
  // The compiler's choice is shuffles across the halves, which early Zen cores run slowly.
  const Vec x = a, y = b;
  if constexpr (kBit == 1) {
    a = _mm256_blend_ps(x, _mm256_moveldup_ps(y), 0xaa);
    b = _mm256_blend_ps(_mm256_movehdup_ps(x), y, 0xaa);
  } else if constexpr (kBit == 2) {
    a = _mm256_shuffle_ps(x, y, 0x44);
    b = _mm256_shuffle_ps(x, y, 0xee);
  } else {
    a = _mm256_insertf128_ps(x, _mm256_castps256_ps128(y), 1);
    b = _mm256_blend_ps(_mm256_castps128_ps256(_mm256_extractf128_ps(x, 1)), y, 0xf0);
  }
#else
#define INTEL_EXT_LOW(i) ((i & kBit) ? kLanes + i - kBit : i)
#define INTEL_EXT_HIGH(i) ((i & kBit) ? kLanes + i : i + kBit)
  const Vec low = INTEL_EXT_SHUFFLE(a, b, INTEL_EXT_LOW);
  b = INTEL_EXT_SHUFFLE(a, b, INTEL_EXT_HIGH);
  a = low;
#undef INTEL_EXT_LOW
#undef INTEL_EXT_HIGH
#endif
}

// Transposes a square by exchanging each bit of the row index with that bit of the lane index.
template <int kBit = 1>
INTEL_EXT_INLINE void transpose_square(Vec (&rows)[kLanes]) {
  INTEL_EXT_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (!(i & kBit)) trade_lanes<kBit>(rows[i], rows[i | kBit]);
  }
  if constexpr (kBit * 2 < kLanes) transpose_square<kBit * 2>(rows);
}

template <int kBit = kLanes / 2>
INTEL_EXT_INLINE float sum_lanes(Vec x) {
  Vec other = x;
  trade_lanes<kBit>(x, other);
  if constexpr (kBit > 1) return sum_lanes<kBit / 2>(x + other);
  return (x + other)[0];
}

// Lane i of the result is the sum of vector i's lanes.
template <int kBit = kLanes / 2>
INTEL_EXT_INLINE Vec sum_each(Vec (&vectors)[kLanes]) {
  INTEL_EXT_UNROLL
  for (int i = 0; i < kBit; ++i) {
    trade_lanes<kBit>(vectors[i], vectors[i + kBit]);
    vectors[i] += vectors[i + kBit];
  }
  if constexpr (kBit > 1) return sum_each<kBit / 2>(vectors);
  return vectors[0];
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
