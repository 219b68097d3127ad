// One step of the backward pass of an LSTM or a GRU. Whoever makes the gradient of some features of
// the state also takes it back through their gates.

#include "cpu/kernels/matmul/operands.h"
#include "cpu/kernels/recurrent/blocks.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

template <bool kLstm>
INTEL_EXT_INLINE void pass_back(const RecurrentStepBack s, int64_t row, int64_t first,
                                int64_t count) {
  const int64_t features = s.cell.features, at = row * features + first;
  const int64_t of_gates = row * s.cell.gates * features + first;
  const auto get = [&](const float* from)
                       INTEL_EXT_ALWAYS { return load(from, Dtype::f32, count); };
  const auto gate = [&](int i) INTEL_EXT_ALWAYS { return get(s.gates + of_gates + i * features); };
  const auto set = [&](float* share, int i, Vec x) INTEL_EXT_ALWAYS {
    store(share + of_gates + i * features, x, Dtype::f32, count);
  };
  char* const carried = element(s.hidden, row, first);
  Vec d = load(carried);
  if (s.out.data) d += load(element(s.out, row, first), s.out.dtype, count);
  const Vec a = gate(0), b = gate(1), candidate = gate(2), second = get(s.history.second + at);
  if constexpr (kLstm) {
    const Vec output = gate(3), squashed = tangent(b * second + a * candidate);
    const Vec of_cell = get(s.cell_state + at) + d * output * (1.f - squashed * squashed);
    set(s.input_share, 0, of_cell * candidate * a * (1.f - a));
    set(s.input_share, 1, of_cell * second * b * (1.f - b));
    set(s.input_share, 2, of_cell * a * (1.f - candidate * candidate));
    set(s.input_share, 3, d * squashed * output * (1.f - output));
    store(s.cell_state + at, of_cell * b, Dtype::f32, count);
    store(carried, Vec{});
  } else {
    const Vec of_candidate = d * (1.f - b) * (1.f - candidate * candidate);
    const Vec of_reset = of_candidate * second * a * (1.f - a);
    const Vec of_update = d * (get(s.history.hidden + at) - candidate) * b * (1.f - b);
    set(s.input_share, 0, of_reset), set(s.hidden_share, 0, of_reset);
    set(s.input_share, 1, of_update), set(s.hidden_share, 1, of_update);
    set(s.input_share, 2, of_candidate), set(s.hidden_share, 2, of_candidate * a);
    store(carried, d * b);
  }
}

void run_block(const RecurrentStepBack& s, int64_t block, int64_t next) {
  const int64_t features = s.cell.features, steps = s.cell.gates * features;
  const int64_t first = block * kBackWidth, end = min(features, first + kBackWidth);
  for (int64_t j = first; j < end; j += kCacheLine / sizeof(float)) {
    prefetch_columns(s.gates, features, {0, s.rows * s.cell.gates}, j);
    prefetch_columns(s.input_share, features, {0, s.rows * s.cell.gates}, j);
    prefetch_columns(s.history.second, features, {0, s.rows}, j);
    if (s.cell.gates == 4) continue;
    prefetch_columns(s.hidden_share, features, {0, s.rows * s.cell.gates}, j);
    prefetch_columns(s.history.hidden, features, {0, s.rows}, j);
  }
  if (s.later_rows > 0) {
    const int64_t bytes = steps * kBackWidth * kStepBytes;
    Prefetch prefetch = prefetch_of(s.packed, ceil_div(features, kBackWidth) * bytes, next * bytes,
                                    bytes, steps * tiles_in(s.later_rows, kBackWidth));
    multiply_strip(
        {s.later, steps * kStepBytes, s.later_rows, steps, s.packed + first * steps, kBackWidth,
         false, static_cast<float*>(s.hidden.data) + first, s.hidden.stride, true},
        prefetch);
  }
  for (int64_t row = 0; row < s.rows; ++row) {
    for (int64_t j = first; j < end; j += kLanes) {
      const auto with = [&](int64_t count) INTEL_EXT_ALWAYS {
        s.cell.gates == 4 ? pass_back<true>(s, row, j, count) : pass_back<false>(s, row, j, count);
      };
      j + kLanes <= end ? with(kLanes) : with(end - j);
    }
  }
}

}  // namespace

void pack_recurrent_back(const RecurrentCell& c, const Rows& weight, float* packed,
                         const Threads& threads) {
  const int64_t blocks = ceil_div(c.features, kBackWidth), steps = c.gates * c.features;
  parallel(threads, workers_for(threads, 16.0 * blocks * steps), blocks, [&](Tasks& tasks) {
    for (int64_t block; (block = tasks.next()) >= 0;) {
      const int64_t first = block * kBackWidth;
      stage_panel({element(weight, 0, first), Dtype::f32, min(kBackWidth, c.features - first),
                   steps, 1, weight.stride},
                  packed + first * steps, kBackWidth);
    }
  });
}

void recurrent_step_back(const RecurrentStepBack& s, const Threads& threads) {
  const double cycles = (s.later_rows + 4.0) * s.cell.gates * s.cell.features + 80.0 * s.rows;
  for_each_block(ceil_div(s.cell.features, kBackWidth), s.later_rows, cycles, s.from_the_end,
                 threads, [&](int64_t block, int64_t next) { run_block(s, block, next); });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
