// What the kernels of recommendation models compute.
#pragma once

#include "cpu/kernels.h"

namespace intel_ext::cpu {

// One table, and the bags of its rows. Bag i is indices[offsets[i]] up to the next bag's first.
struct Bags {
  MutableRows table;
  int64_t features;
  const int64_t* indices;
  int64_t index_count;
  const int64_t* offsets;
  int64_t count;
  bool mean;
  MutableRows pooled;  // a row for each bag
};

// out[sample] = the first input's row, then the dot products of inputs (1, 0), (2, 0), (2, 1), ...
struct Interaction {
  const Rows* inputs;  // of one dtype
  int64_t count;
  int64_t samples;
  int64_t features;
  MutableRows out;
};

}  // namespace intel_ext::cpu
