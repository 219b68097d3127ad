// Attention in blocks of keys, with a running softmax, so that its memory is linear in the length.
//
// A task is one panel of one head's queries. Queries lie in the lanes throughout: the scores come
// out as [key][query], the softmax runs down them with no sum across lanes, and they are then the
// panel for the product with the values as they lie.

#include "cpu/kernels/attention/dropout.h"
#include "cpu/kernels/attention/scaled_attention.h"
#include "cpu/kernels/attention/scores.h"
#include "cpu/kernels/isa/activations.h"
#include "cpu/kernels/isa/copy.h"
#include "cpu/kernels/matmul/operands.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// A block of scores fills under half of L1. A multiple of every tile's height, and of a pair.
constexpr int64_t kBlockKeys = kLanes == 16 ? 96 : 192;

class Worker {
 public:
  Worker(const Attention& a, int64_t width)
      : a_(a),
        dtype_(a.query.dtype),
        most_width_(width),
        feature_steps_(steps_for(a.features, dtype_)),
        key_stride_(round_up(feature_steps_, kLanes)),
        block_keys_(round_up(even_piece(a.keys, kBlockKeys), 2)),
        value_stride_(round_up(steps_for(block_keys_, dtype_), kLanes)) {
    const bool scales = a.method == Method::int16;
    carve_scratch([&](const auto& take) {
      take(keys_, a.keys * key_stride_ * kStepBytes);
      take(values_, ceil_div(a.keys, block_keys_) * a.features * value_stride_ * kStepBytes);
      take(queries_, (feature_steps_ + 1) * width * kStepBytes);
      take(scores_, block_keys_ * width * sizeof(float));
      take(mask_, block_keys_ * width * sizeof(float));
      take(spare_, round_up(block_keys_, kLanes) * max(width, key_stride_) * sizeof(float));
      take(sums_, round_up(a.features, kLanes) * width * sizeof(float));
      take(key_scales_, scales * a.keys * sizeof(float));
      take(value_scales_, scales * a.keys * sizeof(float));
      take(level_sizes_, scales * a.features * sizeof(float));
    });
    for (int64_t i = 0; scales && i < a.features; ++i) level_sizes_[i] = 1 / kValuePeak;
  }

  void run(int64_t task) {
    const int64_t panels = ceil_div(a_.queries, most_width_);
    image_ = task / panels / a_.heads;
    head_ = task / panels % a_.heads;
    first_query_ = task % panels * most_width_;
    segment_ = a_.segments ? a_.segments[image_] : Segment{0, a_.queries, 0, a_.keys};
    count_ = min(most_width_, segment_.queries - first_query_);
    if (count_ <= 0) return;
    width_ = round_up(count_, kLanes);
    enter_head(head_ / (a_.heads / a_.key_heads));
    const bool scales_scores = stage_scores();
    for (int j = 0; j < kMaxVectors; ++j) {
      peak_[j] = splat(-kInfinity);
      total_[j] = Vec{};
    }

    const bool pairs = uses_pairs(dtype_);
    const int64_t seen = a_.causal ? min(segment_.keys, first_query_ + count_) : segment_.keys;
    if (seen == 0) __builtin_memset(sums_, 0, a_.features * width_ * sizeof(float));
    for (int64_t first = 0; first < seen; first += block_keys_) {
      const int64_t keys = min(block_keys_, seen - first);
      multiply_strip({keys_ + first * key_stride_, key_stride_ * kStepBytes, keys,
                      scales_scores ? ceil_div(a_.features, 2) : feature_steps_, queries_, width_,
                      pairs, scores_, width_, false,
                      scales_scores ? key_scales_ + first : nullptr});
      if (a_.mask.data) stage_mask({first, keys});
      scales_weights_ = scales_values_;
      for (int64_t j = 0; j < width_; j += kLanes) weigh({first, keys}, j);
      add_values({first, keys});
    }
    for (int64_t j = 0; j < width_; j += kLanes) write_out(j);
  }

  bool all_finite() const { return sum_lanes(poison_) == 0; }

 private:
  const char* token(const Heads& t, int64_t head, int64_t index) const {
    return element(t.data, t.dtype,
                   image_ * t.batch_stride + head * t.head_stride + index * t.token_stride);
  }

  Lines tokens(const Heads& t, int64_t head, int64_t first, int64_t count) const {
    return {token(t, head, first), dtype_, count, a_.features, t.token_stride, 1};
  }

  float* values_of(int64_t key) const {
    return values_ + key / block_keys_ * a_.features * value_stride_;
  }

  int64_t staged_keys() const {
    return a_.causal ? min(segment_.keys, segment_.queries) : segment_.keys;
  }

  void enter_head(int64_t head) {
    if (image_ * a_.key_heads + head == staged_head_) return;
    staged_head_ = image_ * a_.key_heads + head;
    key_head_ = head;
    keys_as_ = Method::none;
    scales_keys_ = a_.method == Method::int16 && stage_keys(Method::int16);
    scales_values_ = a_.method == Method::int16 && stage_values(true);
    if (!scales_values_) stage_values(false);
  }

  // Keys are copied too: where they lie, a head's are a whole token apart, and share few cache
  // sets. Returns whether the method suits them.
  bool stage_keys(Method method) {
    if (method == keys_as_ || staged_keys() == 0) return true;
    const Lines keys = tokens(a_.key, key_head_, segment_.first_key, staged_keys());
    keys_as_ = method;
    if (method == Method::direct) return stage_rows(keys, keys_, key_stride_), true;
    const bool suits =
        scale_rows({keys.data, dtype_, keys.line_stride}, keys.count, keys.length, nullptr,
                   {reinterpret_cast<char*>(keys_), key_stride_ * kStepBytes, key_scales_});
    largest_key_scale_ = 0;
    for (int64_t i = 0; suits && i < keys.count; ++i)
      largest_key_scale_ = __builtin_fmaxf(largest_key_scale_, key_scales_[i]);
    return suits;
  }

  Lines features_of(Span keys) const {
    return {token(a_.value, key_head_, segment_.first_key + keys.first),
            dtype_,
            a_.features,
            keys.count,
            1,
            a_.value.token_stride};
  }

  bool stage_values(bool scales) const {
    for (int64_t first = 0; first < staged_keys(); first += block_keys_) {
      const int64_t keys = min(block_keys_, staged_keys() - first), stride = a_.value.token_stride;
      Lines lines = features_of({first, keys});
      if (scales) {
        if (!scale_values({lines.data, dtype_, stride}, keys, a_.features, spare_, key_stride_,
                          value_scales_ + first))
          return false;
        lines = {spare_, Dtype::f32, a_.features, ceil_div(keys, 2), 1, key_stride_};
      }
      stage_rows(lines, values_of(first), value_stride_);
    }
    return true;
  }

  // Readies the task's queries and their keys. Returns whether they are integers.
  bool stage_scores() {
    const Lines queries = tokens(a_.query, head_, segment_.first_query + first_query_, count_);
    bool scales = scales_keys_;
    if (scales) stage_panel(queries, queries_, width_);
    for (float* at = queries_; scales && at < queries_ + width_; at += kLanes) {
      scale_lanes(at, width_, a_.features, at, width_);
      scales = are_scores_exact(load(at), largest_key_scale_, a_.scale);
    }
    if (!scales) stage_panel(queries, queries_, width_);
    stage_keys(scales ? Method::int16 : Method::direct);
    return scales;
  }

  // Into [key][query].
  void stage_mask(Span keys) const {
    const Heads& m = a_.mask;
    Rows rows = {element(token(m, head_, first_query_), m.dtype, keys.first), m.dtype,
                 m.token_stride};
    if (m.dtype != Dtype::f32) {
      convert_rows({spare_, Dtype::f32, keys.count}, rows, count_, keys.count, Dtype::f32);
      rows = {spare_, Dtype::f32, keys.count};
    }
    stage_panel({rows.data, Dtype::f32, count_, keys.count, rows.stride, 1}, mask_, width_);
  }

  // Turns one vector of queries' scores into weights, relative to the highest score so far.
  void weigh(Span keys, int64_t j) {
    const int64_t width = width_;
    float* const scores = scores_ + j;
    const int64_t query = first_query_ + j;
    const Scores made(a_, query, keys, scores, mask_ + j, width);

    const Vec before = peak_[j / kLanes];
    Vec peak = before;
    for (int64_t i = 0; i < keys.count; ++i) {
      const Vec score = made[i];
      store(scores + i * width, score);
      peak = at_least(score, peak);
    }
    peak_[j / kLanes] = peak;

    // A query that has seen no key yet gives each a weight of zero.
    const Vec base = peak == -kInfinity ? Vec{} : peak;
    Vec total = {};
    const bool drops = a_.kept;
    KeptWeights kept(a_, image_ * a_.heads + head_, query, keys.first);
    const auto weight = [&](int64_t i, Dtype precision) INTEL_EXT_ALWAYS {
      const Vec w = round_to(exp_or_zero(load(scores + i * width) - base), precision);
      total += w;
      return drops ? (Vec)((Ints)w & kept.next()) : w;
    };
    if (uses_pairs(dtype_)) {
      for (int64_t i = 0; i < keys.count; i += 2) {
        const Vec low = weight(i, Dtype::bf16);
        const Vec high = i + 1 < keys.count ? weight(i + 1, Dtype::bf16) : Vec{};
        store(scores + i / 2 * width, pair_up(low, high));
      }
    } else if (scales_weights_) {
      const float* const value_scales = value_scales_ + keys.first;
      Vec sum = {}, largest = {};
      for (int64_t i = 0; i < keys.count; ++i) {
        const Vec w = weight(i, Dtype::f32), share = w * value_scales[i];
        store(scores + i * width, w);
        sum += share;
        largest = at_least(share, largest);
      }
      scales_weights_ =
          scale_shares(scores, value_scales, keys.count, width, sum, largest, spare_ + j);
    } else {
      for (int64_t i = 0; i < keys.count; ++i) store(scores + i * width, weight(i, Dtype::f32));
    }

    const Vec shrink = exp_or_zero(before - base);
    total_[j / kLanes] = total_[j / kLanes] * shrink + total;
    if (keys.first == 0) return;
    float* sums = sums_ + j;
    for (int64_t n = a_.features; n > 0; --n, sums += width) store(sums, load(sums) * shrink);
  }

  void add_values(Span keys) const {
    const float* values = values_of(keys.first);
    if (scales_values_ && !scales_weights_) {
      stage_rows(features_of(keys), spare_, value_stride_);
      values = spare_;
    }
    multiply_strip({values, value_stride_ * kStepBytes, a_.features,
                    scales_weights_ ? ceil_div(keys.count, 2) : steps_for(keys.count, dtype_),
                    scales_weights_ ? spare_ : scores_, width_, uses_pairs(dtype_), sums_, width_,
                    keys.first > 0, scales_weights_ ? level_sizes_ : nullptr});
  }

  void write_out(int64_t j) {
    // A query that may see no key gives zeros, as in stock.
    const Ints blind = total_[j / kLanes] == 0.f;
    const Vec total = blind ? splat(1) : total_[j / kLanes];
    const Vec peak = blind ? Vec{} : peak_[j / kLanes];
    const Vec inverse = a_.kept_factor / total;
    const int64_t queries = min(kLanes, count_ - j);
    const int64_t first = (image_ * a_.queries + first_query_ + j) * a_.heads + head_;
    for (int64_t i = 0; a_.log_sums && i < queries; ++i) {
      if (a_.peaks) a_.peaks[first + i * a_.heads] = peak[i];
      a_.log_sums[first + i * a_.heads] = (a_.peaks ? 0 : peak[i]) + __builtin_logf(total[i]);
    }
    for (int64_t feature = 0; feature < a_.features; feature += kLanes) {
      const int64_t count = a_.features - feature;
      Vec square[kLanes];
      INTEL_EXT_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        square[i] = i < count ? load(sums_ + (feature + i) * width_ + j) * inverse : Vec{};
      }
      transpose_square(square);
      for (int64_t i = 0; i < queries; ++i) {
        poison_ += square[i] * 0.f;
        char* out =
            const_cast<char*>(token(a_.out, head_, segment_.first_query + first_query_ + j + i));
        store(element(out, dtype_, feature), square[i], dtype_, count);
      }
    }
  }

  const Attention& a_;
  const Dtype dtype_;
  const int64_t most_width_;
  const int64_t feature_steps_;
  const int64_t key_stride_;
  const int64_t block_keys_;
  const int64_t value_stride_;
  float* keys_;     // [key][step]
  float* values_;   // [block][feature][step]
  float* queries_;  // [step][query]
  float* scores_;   // [key][query]
  float* mask_;
  float* spare_;  // for what is staged in two steps
  float* sums_;   // [feature][query]
  float* key_scales_;
  float* value_scales_;
  float* level_sizes_;  // the same for each feature
  Vec poison_ = {};     // zero times every result

  int64_t staged_head_ = -1, key_head_;  // through the batch, and in its image
  Method keys_as_;
  bool scales_keys_, scales_values_;  // integers suit them
  float largest_key_scale_ = 0;

  int64_t image_, head_, first_query_, count_, width_;  // of the task
  Segment segment_;
  bool scales_weights_;  // of the block, which are then in `spare_`
  Vec peak_[kMaxVectors];
  Vec total_[kMaxVectors];
};

}  // namespace

bool attention(const Attention& a, const Threads& threads) {
  const int64_t width = panel_width(a.queries);
  const int64_t panels = a.batch * a.heads * ceil_div(a.queries, width);
  const int workers =
      workers_for(threads, double(panels) * (width / kLanes) * a.keys * (2 * a.features + 16));
  bool finite = true;
  parallel(threads, workers, panels, [&](Tasks& tasks) {
    Worker worker(a, width);
    for (int64_t task; (task = tasks.next()) >= 0;) worker.run(task);
    if (!worker.all_finite()) __atomic_store_n(&finite, false, __ATOMIC_RELAXED);
  });
  return finite;
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
