// Attention for the few queries of a decoding step, over keys and values as they lie in the cache.
//
// The time goes to reading those. So a task takes all the *rows* that share them: the queries, the
// heads of a group, and the beams where the keys are one tensor expanded. It takes only a chunk of
// the keys, which lets a long context use every core. Whoever ends a row's last chunk joins them.

#include "cpu/attention.h"
#include "cpu/kernels/isa/activations.h"
#include "cpu/kernels/isa/elements.h"
#include "cpu/kernels/rows/row_sum.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// Independent sums, to hide the latency of FMA.
constexpr int kSumsAtOnce = 8;
constexpr int64_t kChunkKeys = 128;
constexpr int64_t kMostRows = 32;
// Keys or values that all rows pass over while they lie in L1, and how far ahead they are fetched.
constexpr int64_t kTokensAtOnce = 16;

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
  return sum_each(sums);
}

template <Dtype kDtype, int kVectors>
INTEL_EXT_INLINE void add_values(const float* weights, int64_t keys, const char* values,
                                 int64_t stride, float* totals, int64_t lanes) {
  Vec sums[kVectors] = {};
  for (int64_t i = 0; i < keys; ++i) {
    INTEL_EXT_UNROLL
    for (int v = 0; v < kVectors; ++v)
      sums[v] += weights[i] * load(element(values, kDtype, i * stride + v * kLanes), kDtype, lanes);
  }
  INTEL_EXT_UNROLL
  for (int v = 0; v < kVectors; ++v)
    store(totals + v * kLanes, load(totals + v * kLanes) + sums[v]);
}

struct Row {
  int64_t image;
  int64_t head;
  int64_t index;
};

class FewQueries {
 public:
  explicit FewQueries(const Attention& a)
      : a_(a),
        images_(a.key.batch_stride == 0 && a.value.batch_stride == 0 ? a.batch : 1),
        shared_heads_(a.heads / a.key_heads),
        rows_(images_ * shared_heads_ * a.queries, kMostRows),
        keys_(a.causal ? min(a.keys, a.queries) : a.keys),
        chunks_(ceil_div(keys_, kChunkKeys)),
        groups_(a.batch / images_ * a.key_heads * rows_.count),
        width_(round_up(a.features, kLanes)) {
    carve_scratch([&](const auto& take) {
      take(parts_, tasks() * rows_[0].count * (width_ + kLanes) * sizeof(float));
      take(chunks_done_, groups_ * sizeof(int64_t));
    });
    __builtin_memset(chunks_done_, 0, groups_ * sizeof(int64_t));
  }

  int64_t tasks() const { return groups_ * chunks_; }

  // Returns whether the results that it wrote are finite.
  template <Dtype kDtype>
  bool run(int64_t task) const {
    const int64_t group = task / chunks_, first = task % chunks_ * kChunkKeys;
    const int64_t count = min(kChunkKeys, keys_ - first);
    const int64_t key_head = group / rows_.count % a_.key_heads;
    const int64_t image = group / rows_.count / a_.key_heads;
    const Span own = rows_[group % rows_.count];
    Row rows[kMostRows];
    for (int64_t r = 0; r < own.count; ++r) {
      const int64_t heads = (own.first + r) / a_.queries;
      rows[r] = {image + heads / shared_heads_, key_head * shared_heads_ + heads % shared_heads_,
                 (own.first + r) % a_.queries};
    }

    // The chunk's keys, its values, and then the next chunk's keys are one stream. Each row fetches
    // its share of the stretch after the one that it reads, so that memory is never idle.
    const int64_t bytes = a_.features * size_of(kDtype);
    const auto fetch = [&](int64_t stretch, int64_t r) INTEL_EXT_ALWAYS {
      for (int64_t i = stretch + r; i < stretch + kTokensAtOnce; i += own.count) {
        const bool is_value = count <= i && i < 2 * count;
        const int64_t index = first + (i < count ? i : i - count);
        if (index >= keys_) break;
        const char* from = token(is_value ? a_.value : a_.key, image, key_head, index);
        for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(from + at);
      }
    };

    alignas(kCacheLine) float scores[kMostRows][kChunkKeys];
    for (int64_t at = 0; at < count; at += kTokensAtOnce) {
      for (int64_t r = 0; r < own.count; ++r) {
        fetch(at + kTokensAtOnce, r);
        for (int64_t i = at; i < min(count, at + kTokensAtOnce); i += kLanes) {
          const char* keys = token(a_.key, image, key_head, first + i);
          store(scores[r] + i, count - i >= kLanes
                                   ? score<kDtype>(rows[r], keys, first + i, kLanes)
                                   : score<kDtype>(rows[r], keys, first + i, count - i));
        }
      }
    }
    for (int64_t r = 0; r < own.count; ++r) to_weights(scores[r], count, part(task, r));
    for (int64_t at = 0; at < count; at += kTokensAtOnce) {
      for (int64_t r = 0; r < own.count; ++r) {
        fetch(count + at + kTokensAtOnce, r);
        weigh<kDtype>(scores[r] + at, min(kTokensAtOnce, count - at),
                      token(a_.value, image, key_head, first + at), part(task, r));
      }
    }

    if (chunks_ > 1 && __atomic_add_fetch(chunks_done_ + group, 1, __ATOMIC_ACQ_REL) < chunks_)
      return true;
    bool is_finite = true;
    for (int64_t r = 0; r < own.count; ++r) is_finite &= join<kDtype>(group, r, rows[r]);
    return is_finite;
  }

 private:
  // A row's weighted values for one chunk, then its highest score and the sum of its weights.
  float* part(int64_t task, int64_t r) const {
    return parts_ + (task * rows_[0].count + r) * (width_ + kLanes);
  }

  template <Dtype kDtype>
  INTEL_EXT_INLINE Vec score(const Row& row, const char* keys, int64_t first, int64_t count) const {
    Vec x = a_.scale * scores_of<kDtype>(token(a_.query, row.image, row.head, row.index), keys,
                                         a_.key.token_stride, count, a_.features);
    if (a_.mask.data) {
      const char* mask = token(a_.mask, row.image, row.head, row.index);
      x += load(element(mask, a_.mask.dtype, first), a_.mask.dtype, count);
    }
    const int32_t seen = a_.causal ? min(count, row.index + 1 - first) : count;
    return lane_numbers() < seen ? x : splat(-kInfinity);
  }

  void to_weights(float* scores, int64_t count, float* sums) const {
    Vec peaks = splat(-kInfinity);
    for (int64_t i = 0; i < count; i += kLanes) peaks = at_least(peaks, load(scores + i));
    float peak = peaks[0];
    for (int lane = 1; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
    const float base = peak == -kInfinity ? 0 : peak;  // the mask may hide this whole chunk
    for (int64_t j = 0; j < width_; j += kLanes) store(sums + j, Vec{});
    sums[width_] = peak;
    sums[width_ + 1] = sum_of(count, [&](int64_t j, int64_t) INTEL_EXT_ALWAYS {
      const Vec weight = exp_or_zero(load(scores + j) - base);
      store(scores + j, weight);
      return weight;
    });
  }

  template <Dtype kDtype>
  INTEL_EXT_INLINE void weigh(const float* weights, int64_t count, const char* values,
                              float* sums) const {
    int64_t j = 0;
    const auto add = [&]<int kVectors>(int64_t lanes) INTEL_EXT_ALWAYS {
      add_values<kDtype, kVectors>(weights, count, element(values, kDtype, j),
                                   a_.value.token_stride, sums + j, lanes);
      j += kVectors * kLanes;
    };
    while (j + kSumsAtOnce * kLanes <= a_.features) add.template operator()<kSumsAtOnce>(kLanes);
    if (j + kSumsAtOnce / 2 * kLanes <= a_.features)
      add.template operator()<kSumsAtOnce / 2>(kLanes);
    while (j < a_.features) add.template operator()<1>(a_.features - j);
  }

  template <Dtype kDtype>
  bool join(int64_t group, int64_t r, const Row& row) const {
    const auto chunk = [&](int64_t c) { return part(group * chunks_ + c, r); };
    float peak = -kInfinity, total = 0;
    for (int64_t c = 0; c < chunks_; ++c) peak = chunk(c)[width_] > peak ? chunk(c)[width_] : peak;
    for (int64_t c = 0; c < chunks_; ++c) {
      float* own = chunk(c) + width_;
      own[0] = exp_or_zero(splat(own[0] - peak))[0];
      total += own[0] * own[1];
    }
    a_.log_sums[(row.image * a_.queries + row.index) * a_.heads + row.head] =
        peak + __builtin_logf(total);
    char* out = const_cast<char*>(token(a_.out, row.image, row.head, row.index));
    Vec broken = {};
    for (int64_t j = 0; j < a_.features; j += kLanes) {
      Vec sum = {};
      for (int64_t c = 0; c < chunks_; ++c) sum += chunk(c)[width_] * load(chunk(c) + j);
      const Vec result = sum * (1 / total);
      store(element(out, kDtype, j), result, kDtype, a_.features - j);
      broken += result - result;
    }
    return sum_lanes(broken) == 0;
  }

  const Attention& a_;
  const int64_t images_;  // that share their keys
  const int64_t shared_heads_;
  const Pieces rows_;
  const int64_t keys_;
  const int64_t chunks_;
  const int64_t groups_;
  const int64_t width_;
  float* parts_;
  int64_t* chunks_done_;  // for each group
};

}  // namespace

bool few_query_attention(const Attention& a, const Threads& threads) {
  const FewQueries plan(a);
  const double rows = a.batch * a.heads * a.queries;
  const int workers = workers_for(threads, rows * (a.keys * (3.0 * a.features / kLanes + 4) + 200));
  bool finite = true;
  parallel(threads, workers, plan.tasks(), [&](Tasks& tasks) {
    with_dtype(a.query.dtype, [&](auto dtype) {
      for (int64_t task; (task = tasks.next()) >= 0;) {
        if (!plan.run<decltype(dtype)::kDtype>(task))
          __atomic_store_n(&finite, false, __ATOMIC_RELAXED);
      }
    });
  });
  return finite;
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
