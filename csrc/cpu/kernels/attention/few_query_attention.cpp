// Attention for the few queries of a decoding step, over keys and values as they lie in the cache.
//
// A task is one query of one head, and features lie in the lanes. Heads that share their keys are
// neighbouring tasks, and so mostly find them in L2.

#include "cpu/kernels/drivers.h"
#include "cpu/kernels/isa/activations.h"
#include "cpu/kernels/isa/elements.h"
#include "cpu/kernels/rows/row_sum.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// Independent sums, to hide the latency of FMA.
constexpr int kSumsAtOnce = 8;
// Keys whose values are added up on their own, which keeps a long sum's rounding error small.
constexpr int64_t kKeysAtOnce = 128;

const char* token(const Heads& h, int64_t image, int64_t head, int64_t index) {
  return element(h.data, h.dtype,
                 image * h.batch_stride + head * h.head_stride + index * h.token_stride);
}

// In each lane, the product of the query with one of `count` keys.
template <Dtype kDtype>
INTEL_EXT_INLINE Vec scores_of(const char* query, const char* keys, int64_t stride, int64_t count,
                               int64_t features) {
  Vec sums[kLanes];
  INTEL_EXT_UNROLL
  for (int i = 0; i < kLanes; ++i) sums[i] = Vec{};
  const auto vector = [&](int64_t j, int64_t lanes) INTEL_EXT_ALWAYS {
    const Vec q = load(element(query, kDtype, j), kDtype, lanes);
    INTEL_EXT_UNROLL
    for (int i = 0; i < kLanes; ++i)
      sums[i] += q * load(element(keys, kDtype, min(i, count - 1) * stride + j), kDtype, lanes);
  };
  int64_t j = 0;
  for (; j + kLanes <= features; j += kLanes) vector(j, kLanes);
  if (j < features) vector(j, features - j);
  transpose_square(sums);
  INTEL_EXT_UNROLL
  for (int i = 1; i < kLanes; ++i) sums[0] += sums[i];
  return sums[0];
}

// Returns x - x of the results, which is zero where they are finite.
template <Dtype kDtype, int kVectors>
INTEL_EXT_INLINE Vec weigh_values(const float* weights, int64_t keys, const char* values,
                                  int64_t stride, float factor, char* out, int64_t lanes) {
  Vec totals[kVectors] = {};
  for (int64_t first = 0; first < keys; first += kKeysAtOnce) {
    Vec sums[kVectors] = {};
    for (int64_t i = first; i < min(keys, first + kKeysAtOnce); ++i) {
      INTEL_EXT_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums[v] +=
            weights[i] * load(element(values, kDtype, i * stride + v * kLanes), kDtype, lanes);
    }
    INTEL_EXT_UNROLL
    for (int v = 0; v < kVectors; ++v) totals[v] += sums[v];
  }
  Vec broken = {};
  INTEL_EXT_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Vec result = totals[v] * factor;
    store(element(out, kDtype, v * kLanes), result, kDtype, lanes);
    broken += result - result;
  }
  return broken;
}

template <Dtype kDtype>
bool attend(const Attention& a, int64_t task, float* scores) {
  const int64_t index = task % a.queries, head = task / a.queries % a.heads;
  const int64_t image = task / a.queries / a.heads, key_head = head / (a.heads / a.key_heads);
  const int64_t seen = a.causal ? min(a.keys, index + 1) : a.keys;
  const char* query = token(a.query, image, head, index);
  const char* mask = a.mask.data ? token(a.mask, image, head, index) : nullptr;

  Vec peaks = splat(-kInfinity);
  const auto score = [&](int64_t i, int64_t count) INTEL_EXT_ALWAYS {
    Vec x = a.scale * scores_of<kDtype>(query, token(a.key, image, key_head, i), a.key.token_stride,
                                        count, a.features);
    if (mask) x += load(element(mask, a.mask.dtype, i), a.mask.dtype, count);
    x = lane_numbers() < static_cast<int32_t>(count) ? x : splat(-kInfinity);
    peaks = at_least(peaks, x);
    store(scores + i, x);
  };
  int64_t i = 0;
  for (; i + kLanes <= seen; i += kLanes) score(i, kLanes);
  if (i < seen) score(i, seen - i);

  float peak = peaks[0];
  for (int lane = 1; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
  const float total = sum_of(seen, [&](int64_t j, int64_t) INTEL_EXT_ALWAYS {
    const Vec weight = exp_or_zero(load(scores + j) - peak);
    store(scores + j, weight);
    return weight;
  });
  a.log_sums[(image * a.queries + index) * a.heads + head] = peak + __builtin_logf(total);

  const char* values = token(a.value, image, key_head, 0);
  char* out = const_cast<char*>(token(a.out, image, head, index));
  Vec broken = {};
  const auto weigh = [&]<int kVectors>(int64_t j, int64_t lanes) INTEL_EXT_ALWAYS {
    broken += weigh_values<kDtype, kVectors>(scores, seen, element(values, kDtype, j),
                                             a.value.token_stride, 1 / total,
                                             element(out, kDtype, j), lanes);
  };
  int64_t j = 0;
  for (; j + kSumsAtOnce * kLanes <= a.features; j += kSumsAtOnce * kLanes)
    weigh.template operator()<kSumsAtOnce>(j, kLanes);
  for (; j + kSumsAtOnce / 2 * kLanes <= a.features; j += kSumsAtOnce / 2 * kLanes)
    weigh.template operator()<kSumsAtOnce / 2>(j, kLanes);
  for (; j < a.features; j += kLanes) weigh.template operator()<1>(j, a.features - j);
  return sum_lanes(broken) == 0;
}

}  // namespace

bool few_query_attention(const Attention& a, const Threads& threads) {
  const int64_t count = a.batch * a.heads * a.queries;
  bool finite = true;
  const int workers =
      workers_for(threads, count * (a.keys * (3.0 * a.features / kLanes + 4) + 200));
  parallel(threads, workers, count, [&](Tasks& tasks) {
    float* scores = reinterpret_cast<float*>(scratch(round_up(a.keys, kLanes) * sizeof(float)));
    with_dtype(a.query.dtype, [&](auto dtype) {
      for (int64_t task; (task = tasks.next()) >= 0;) {
        if (!attend<decltype(dtype)::kDtype>(a, task, scores))
          __atomic_store_n(&finite, false, __ATOMIC_RELAXED);
      }
    });
  });
  return finite;
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
