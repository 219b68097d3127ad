// What the kernels of an LSTM or a GRU compute: one time step, in either pass.
//
// Gates are in torch's order: input, forget, candidate and output; or reset, update and candidate.
// Arrays of floats have a dense row for each sequence.
#pragma once

#include "cpu/kernels.h"

namespace intel_ext::cpu {

struct RecurrentCell {
  int64_t gates;  // 4 for an LSTM, and 3 for a GRU
  int64_t features;
  Dtype operand;  // of the forward product: f32, or bf16 where that is native
};

// What the backward pass reads besides the gates.
struct RecurrentHistory {
  float* hidden = nullptr;  // ahead of the step
  float* second = nullptr;  // an LSTM's cell ahead of it; a GRU's candidate's share from `hidden`
};

struct RecurrentStep {
  RecurrentCell cell;
  int64_t rows;
  // The state's share of the gates is either made here, from `packed` and `last`, or for at most 24
  // rows is in `sums`.
  const void* packed;
  Rows last;
  MutableRows next;   // for the next step's `last`
  bool from_the_end;  // taken in turns, so that what the last step read last is still in the cache
  const float* sums;
  const float* candidate_bias;  // a GRU's, on the state's share; padded
  float* gates;  // the input's share and the other biases; with a history, then their activations
  float* hidden;
  float* cell_state;
  MutableRows out;
  RecurrentHistory history;
};

// First passes the `later` step's gradient on to `hidden`, and then goes back through this step.
struct RecurrentStepBack {
  RecurrentCell cell;
  int64_t rows;  // may be 0
  const float* packed;
  const float* later;  // its `hidden_share`
  int64_t later_rows;
  bool from_the_end;
  const float* gates;
  RecurrentHistory history;
  // All the rest are gradients.
  Rows out;            // may have no data
  MutableRows hidden;  // floats, with padded rows
  float* cell_state;
  float* input_share;
  float* hidden_share;  // for an LSTM, the same array
};

}  // namespace intel_ext::cpu
