// What the kernels of attention compute.
#pragma once

#include "cpu/kernels.h"

namespace intel_ext::cpu {

// The tokens of one sequence, among others' that lie end to end. It may have no keys.
struct Segment {
  int64_t first_query;
  int64_t queries;
  int64_t first_key;
  int64_t keys;
};

// softmax(scale * query key^T + mask) value.
struct Attention {
  Heads query;
  Heads key;
  Heads value;
  Heads mask;  // optional; its features are the keys
  int64_t batch;
  int64_t heads;
  int64_t key_heads;  // divides `heads`
  int64_t queries;
  int64_t keys;
  int64_t features;
  float scale;
  bool causal;      // query i sees keys 0 to i
  Heads out;        // which is written to, in the query's dtype
  float* log_sums;  // [batch, query, head]: the logarithm of each softmax's denominator
  // If given, one for each of the batch. `queries` and `keys` are then the most that any has, and
  // there is no mask, nor `log_sums`.
  const Segment* segments = nullptr;
  // If given, it has each query's highest score, and `log_sums` are relative to that. Together they
  // would lose the sum beside a mask of the lowest float.
  float* peaks = nullptr;
  // If given, a dropout of the weights: their bits as in `Dropout`, by [batch, head, query, key].
  const uint8_t* kept = nullptr;
  float kept_factor = 1;
  // Integers serve where they lose less than a rounding to bf16. No backward pass can follow.
  Method method = Method::direct;
};

// Of `attention`, which has run, without segments. The last three are written to. Those of the keys
// and values have a head for each of the query's.
struct AttentionGradient {
  Attention attention;
  Heads of_out;
  Heads of_query;
  Heads of_key;
  Heads of_value;
};

}  // namespace intel_ext::cpu
