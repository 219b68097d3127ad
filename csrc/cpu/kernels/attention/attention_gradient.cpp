// Attention's backward pass, in floats. It makes each block of weights again from the scores.
//
// A task is one head. As in the forward pass, queries lie in the lanes, and a block is
// [key][query]. With P for the weights, and dS for the scores' gradient,
//
//   dS = scale P (V dO - sum(O dO)),   dQ = K^T dS,   dK = dS Q,   dV = P dO.

#include "cpu/kernels/attention/dropout.h"
#include "cpu/kernels/attention/scores.h"
#include "cpu/kernels/isa/activations.h"
#include "cpu/kernels/isa/copy.h"
#include "cpu/kernels/matmul/operands.h"
#include "cpu/kernels/rows/row_sum.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

constexpr int64_t kBlockKeys = 96;
// The length of the sums for dK and dV. Longer blocks waste more of a causal triangle.
constexpr int64_t kBlockQueries = kLanes == 16 ? 64 : 48;
constexpr int64_t kMostPanels = kBlockQueries / kLanes;

// Of a panel of queries: it divides a block.
int64_t width_for(int64_t queries) {
  const int64_t wide = kBestVectors * kLanes, narrow = 2 * kLanes;
  return queries <= kLanes                                     ? kLanes
         : round_up(queries, narrow) < round_up(queries, wide) ? narrow
                                                               : wide;
}

class Worker {
 public:
  explicit Worker(const AttentionGradient& g)
      : g_(g),
        a_(g.attention),
        width_(width_for(a_.queries)),
        padded_(round_up(a_.features, kLanes)),
        across_(padded_ / kLanes, kBestVectors) {
    carve_scratch([&](const auto& take) {
      const auto each = [&](int64_t floats, auto&... arrays) {
        (take(arrays, floats * sizeof(float)), ...);
      };
      each(a_.keys * padded_, keys_, values_, of_keys_, of_values_);
      each(kBlockQueries * padded_, query_.turned, query_.panels, gradient_.turned,
           gradient_.panels, rows_, outs_, of_queries_);
      each(kBlockQueries * kBlockKeys, weights_, of_scores_, mask_, mask_rows_);
    });
  }

  // Returns whether every result is finite.
  bool run(int64_t task) {
    image_ = task / a_.heads;
    head_ = task % a_.heads;
    widen(keys_, a_.key, head_ / (a_.heads / a_.key_heads), {0, a_.keys});
    widen(values_, a_.value, head_ / (a_.heads / a_.key_heads), {0, a_.keys});
    __builtin_memset(of_keys_, 0, a_.keys * padded_ * sizeof(float));
    __builtin_memset(of_values_, 0, a_.keys * padded_ * sizeof(float));
    poison_ = Vec{};
    for (int64_t first = 0; first < a_.queries; first += kBlockQueries) {
      enter({first, min(kBlockQueries, a_.queries - first)});
      const int64_t seen = a_.causal ? min(a_.keys, first + queries_.count) : a_.keys;
      for (int64_t key = 0; key < seen; key += kBlockKeys)
        run_block({key, min(kBlockKeys, seen - key)});
      for (int64_t j = 0; j < queries_.count; j += width_) {
        transpose_rows({rows_ + j * padded_, Dtype::f32, padded_},
                       {of_queries_ + j * padded_, Dtype::f32, width_}, a_.features, width_);
      }
      write_out(g_.of_query, rows_, queries_);
    }
    write_out(g_.of_key, of_keys_, {0, a_.keys});
    write_out(g_.of_value, of_values_, {0, a_.keys});
    return sum_lanes(poison_) == 0;
  }

 private:
  // A block of queries, or of the result's gradient.
  struct Side {
    float* turned;  // [panel of queries][feature][query]
    float* panels;  // [panel of features][query][feature]
  };

  Rows tokens(const Heads& t, int64_t head, int64_t first) const {
    const int64_t at = image_ * t.batch_stride + head * t.head_stride + first * t.token_stride;
    return {element(t.data, t.dtype, at), t.dtype, t.token_stride};
  }

  void widen(float* to, const Heads& from, int64_t head, Span span) const {
    convert_rows({to, Dtype::f32, padded_}, tokens(from, head, span.first), span.count, a_.features,
                 Dtype::f32);
  }

  void stage(const Side& side, const Heads& from) const {
    widen(rows_, from, head_, queries_);
    for (int64_t j = 0; j < queries_.count; j += width_) {
      stage_panel({rows_ + j * padded_, Dtype::f32, min(width_, queries_.count - j), a_.features,
                   padded_, 1},
                  side.turned + j * padded_, width_);
    }
    for (int64_t i = 0; i < across_.count; ++i) {
      const int64_t first = across_[i].first * kLanes, width = across_[i].count * kLanes;
      stage_panel(
          {rows_ + first, Dtype::f32, min(width, a_.features - first), queries_.count, 1, padded_},
          side.panels + first * kBlockQueries, width);
    }
  }

  void enter(Span queries) {
    queries_ = queries;
    stage(query_, a_.query);
    stage(gradient_, g_.of_out);
    widen(outs_, a_.out, head_, queries);
    for (int64_t i = 0; i < kBlockQueries; ++i) {
      peaks_[i] = log_sums_[i] = projections_[i] = 0;
      if (i >= queries.count) continue;
      const int64_t at = (image_ * a_.queries + queries.first + i) * a_.heads + head_;
      log_sums_[i] = a_.log_sums[at];
      if (a_.peaks) peaks_[i] = a_.peaks[at];
      projections_[i] = sum_of(a_.features, [&](int64_t j, int64_t) {
        return load(rows_ + i * padded_ + j) * load(outs_ + i * padded_ + j);
      });
    }
  }

  void run_block(Span keys) {
    const int64_t row_bytes = padded_ * kStepBytes;
    Prefetch none = {reinterpret_cast<const char*>(keys_), 0};
    Run runs[kMostPanels];
    int64_t panels = 0;
    for (int64_t j = 0; j < queries_.count; j += width_) {
      const int64_t count = min(width_, queries_.count - j);
      float *weights = weights_ + j * kBlockKeys, *of_scores = of_scores_ + j * kBlockKeys;
      runs[panels++] = {j * kBlockKeys * kStepBytes, count};
      multiply_strip({keys_ + keys.first * padded_, row_bytes, keys.count, a_.features,
                      query_.turned + j * padded_, width_, false, weights, width_, false});
      multiply_strip({values_ + keys.first * padded_, row_bytes, keys.count, a_.features,
                      gradient_.turned + j * padded_, width_, false, of_scores, width_, false});
      if (a_.mask.data) stage_mask({j, count}, keys);
      for (int64_t lane = 0; lane < width_; lane += kLanes)
        weigh(keys, j + lane, weights + lane, of_scores + lane, mask_ + lane);
      const Run all_keys = {0, keys.count};
      multiply({.first_row = keys_ + keys.first * padded_,
                .row_bytes = kStepBytes,
                .count = a_.features,
                .runs = &all_keys,
                .panel = of_scores,
                .width = width_,
                .pairs = false,
                .sums = of_queries_ + j * padded_,
                .sums_stride = width_,
                .accumulate = keys.first > 0,
                .step_bytes = row_bytes},
               none);
    }
    const auto add = [&](const float* block, const Side& side, float* sums) {
      for (int64_t i = 0; i < across_.count; ++i) {
        const int64_t first = across_[i].first * kLanes;
        multiply({.first_row = block,
                  .row_bytes = width_ * kStepBytes,
                  .count = keys.count,
                  .runs = runs,
                  .run_count = panels,
                  .panel = side.panels + first * kBlockQueries,
                  .width = across_[i].count * kLanes,
                  .pairs = false,
                  .sums = sums + keys.first * padded_ + first,
                  .sums_stride = padded_,
                  .accumulate = true},
                 none);
      }
    };
    add(weights_, gradient_, of_values_);
    add(of_scores_, query_, of_keys_);
  }

  void stage_mask(Span queries, Span keys) const {
    Rows rows = tokens(a_.mask, head_, queries_.first + queries.first);
    rows.data = element(rows, 0, keys.first);
    convert_rows({mask_rows_, Dtype::f32, keys.count}, rows, queries.count, keys.count, Dtype::f32);
    stage_panel({mask_rows_, Dtype::f32, queries.count, keys.count, keys.count, 1}, mask_, width_);
  }

  // Turns scores into weights, and the weights' gradient into the scores'.
  void weigh(Span keys, int64_t j, float* weights, float* gradients, const float* mask) const {
    const int64_t width = width_, query = queries_.first + j;
    const Vec scale = splat(a_.scale), peak = load(peaks_ + j), log_sum = load(log_sums_ + j);
    const Vec projection = load(projections_ + j), kept_factor = splat(a_.kept_factor);
    const Scores scores(a_, query, keys, weights, mask, width);
    const bool drops = a_.kept;
    KeptWeights kept(a_, image_ * a_.heads + head_, query, keys.first);
    for (int64_t i = 0; i < keys.count; ++i) {
      const Vec weight = exp_or_zero(at_most(scores[i] - peak - log_sum, splat(80)));
      const Vec factor = drops ? (Vec)(kept.next() & (Ints)kept_factor) : splat(1);
      store(weights + i * width, weight * factor);
      store(gradients + i * width,
            weight * scale * (load(gradients + i * width) * factor - projection));
    }
  }

  void write_out(const Heads& to, const float* from, Span span) {
    const Rows rows = tokens(to, head_, span.first);
    Vec poison = poison_;
    for (int64_t i = 0; i < span.count; ++i) {
      for (int64_t j = 0; j < a_.features; j += kLanes) {
        const Vec x = load(from + i * padded_ + j, Dtype::f32, a_.features - j);
        poison += x - x;
        store(const_cast<char*>(element(rows, i, j)), x, to.dtype, a_.features - j);
      }
    }
    poison_ = poison;
  }

  const AttentionGradient& g_;
  const Attention& a_;
  const int64_t width_;
  const int64_t padded_;                           // features
  const Pieces across_;                            // their vectors, as panels
  float *keys_, *values_, *of_keys_, *of_values_;  // [key][feature]
  Side query_, gradient_;
  float *rows_, *outs_;          // [query][feature]
  float* of_queries_;            // as `Side::turned`
  float *weights_, *of_scores_;  // [panel of queries][key][query]
  float *mask_, *mask_rows_;
  float peaks_[kBlockQueries], log_sums_[kBlockQueries], projections_[kBlockQueries];
  Vec poison_;

  int64_t image_, head_;
  Span queries_;
};

}  // namespace

bool attention_gradient(const AttentionGradient& g, const Threads& threads) {
  const Attention& a = g.attention;
  const double vectors = double(a.batch) * a.heads * ceil_div(a.queries, kLanes) * a.keys;
  return parallel_while(threads, workers_for(threads, vectors * (3 * a.features + 16)),
                        a.batch * a.heads, [&] { return Worker(g); });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
