// The loops that ceiling.py times, on this machine's widest vectors.

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
typedef float Vec __attribute__((vector_size(4 * kLanes)));

// Enough independent sums for two units with a latency of six.
constexpr int kSums = 12;
volatile float opaque = 0;

template <class Step>
double repeat(int steps, int products, const Step& step) {
  const Vec factor = opaque - Vec{};
  Vec sums[kSums];
#pragma GCC unroll 16
  for (Vec& sum : sums) sum = opaque - Vec{};
  for (int i = 0; i < steps; ++i) {
#pragma GCC unroll 16
    for (Vec& sum : sums) sum = step(sum, factor);
  }
#pragma GCC unroll 16
  for (const Vec& sum : sums) opaque = sum[0] + sum[kLanes - 1];
  return 2.0 * steps * kSums * kLanes * products;
}

}  // namespace

// Returns how many operations it did.
extern "C" double multiply(int steps, [[maybe_unused]] bool bf16) {
#if defined(__AVX512BF16__)
  if (bf16) {
    return repeat(steps, 2, [](Vec sum, Vec x) -> Vec {
      return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x);
    });
  }
#endif
  return repeat(steps, 1, [](Vec sum, Vec x) { return sum * x + x; });
}

// From eight places at once, which is as fast as a core reads. Returns how many bytes it read.
extern "C" double read_memory(const Vec* memory, long bytes) {
  constexpr int kStreams = 8;
  const long length = bytes / sizeof(Vec) / kStreams - 66;  // which spreads them over cache sets
  Vec sums[kStreams] = {};
  for (long i = 0; i < length; ++i) {
#pragma GCC unroll 8
    for (int s = 0; s < kStreams; ++s) sums[s] += memory[s * length + i];
  }
  for (const Vec& sum : sums) opaque = sum[0] + sum[kLanes - 1];
  return double(length) * kStreams * sizeof(Vec);
}
