// One step of an LSTM or a GRU.
//
// A panel holds all the gates of one vector of features, so that whoever makes their sums also
// finishes them, and threads meet once a step. Each thread has the same panels on every step.

#include "cpu/kernels/isa/copy.h"
#include "cpu/kernels/recurrent/blocks.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// As [block of features][part of the gates][step][gate of the part][lane].
struct Packing {
  explicit Packing(const RecurrentCell& c)
      : blocks(ceil_div(c.features, kLanes)),
        steps(steps_for(c.features, c.operand)),
        width((c.gates <= kMaxVectors ? c.gates : 1) * kLanes),
        block_floats(steps * c.gates * kLanes) {}

  int64_t blocks, steps;
  int64_t width;  // of a part
  int64_t block_floats;
};

// `sums` has the state's share of the gates, for one vector of features from `first` on, and
// at most kRowsAtOnce rows.
template <bool kLstm>
INTEL_EXT_INLINE void finish(const RecurrentStep s, const float* sums, int64_t row_stride,
                             int64_t gate_stride, Span rows, int64_t first, int64_t count) {
  const int64_t features = s.cell.features;
  const auto get = [&](const float* from)
                       INTEL_EXT_ALWAYS { return load(from, Dtype::f32, count); };
  const auto set = [&](float* to, Vec x) INTEL_EXT_ALWAYS { store(to, x, Dtype::f32, count); };
  // The exponentials that need no others go first, where they overlap.
  Vec opened[kRowsAtOnce][4];
  for (int64_t i = 0; i < rows.count; ++i) {
    const float* gates = s.gates + (rows.first + i) * s.cell.gates * features + first;
    INTEL_EXT_UNROLL
    for (int gate = 0; gate < (kLstm ? 4 : 2); ++gate) {
      const Vec sum =
          get(gates + gate * features) + get(sums + i * row_stride + gate * gate_stride);
      opened[i][gate] = gate == 2 ? tangent(sum) : logistic(sum);
    }
  }
  for (int64_t i = 0; i < rows.count; ++i, sums += row_stride) {
    const int64_t row = rows.first + i, at = row * features + first;
    float* const gates = s.gates + row * s.cell.gates * features + first;
    const Vec last = get(s.hidden + at), a = opened[i][0], b = opened[i][1];
    Vec candidate, second, hidden;
    if constexpr (kLstm) {
      candidate = opened[i][2];
      second = get(s.cell_state + at);
      const Vec cell = b * second + a * candidate;
      set(s.cell_state + at, cell);
      hidden = opened[i][3] * tangent(cell);
    } else {
      second = get(sums + 2 * gate_stride) + load(s.candidate_bias + first);
      candidate = tangent(get(gates + 2 * features) + a * second);
      hidden = (last - candidate) * b + candidate;
    }
    set(s.hidden + at, hidden);
    store(element(s.out, row, first), hidden, s.out.dtype, count);
    if (s.next.data) store(element(s.next, row, first), hidden, s.next.dtype, count);
    if (!s.history.hidden) continue;
    set(s.history.hidden + at, last);
    set(s.history.second + at, second);
    set(gates, a);
    set(gates + features, b);
    set(gates + 2 * features, candidate);
    if constexpr (kLstm) set(gates + 3 * features, opened[i][3]);
  }
}

void finish_block(const RecurrentStep& s, const float* sums, int64_t row_stride,
                  int64_t gate_stride, Span rows, int64_t first) {
  const auto with = [&](int64_t count) INTEL_EXT_ALWAYS {
    s.cell.gates == 4 ? finish<true>(s, sums, row_stride, gate_stride, rows, first, count)
                      : finish<false>(s, sums, row_stride, gate_stride, rows, first, count);
  };
  first + kLanes <= s.cell.features ? with(kLanes) : with(s.cell.features - first);
}

// A tile of one row would wait on its few sums, and so read under half of what L2 delivers.
template <int kGates>
void multiply_one_row(const float* row, int64_t steps, const float* panel, float* out) {
  constexpr int kChains = 3;
  Vec sums[kChains][kGates] = {};
  int64_t k = 0;
  for (; k + kChains <= steps; k += kChains, panel += kChains * kGates * kLanes)
    INTEL_EXT_EACH_SUM(sums, sum += row[k + i] * load(panel + i * kGates * kLanes + j));
  for (; k < steps; ++k, panel += kGates * kLanes)
    INTEL_EXT_EACH_SUM(sums, if (i == 0) sum += row[k] * load(panel + j));
  INTEL_EXT_UNROLL
  for (int j = 0; j < kGates; ++j) store(out + j * kLanes, sums[0][j] + sums[1][j] + sums[2][j]);
}

void run_block(const RecurrentStep& s, const Packing& p, int64_t block, int64_t next) {
  const int64_t features = s.cell.features, first = block * kLanes, width = s.cell.gates * kLanes;
  const float* packed = static_cast<const float*>(s.packed);
  alignas(kCacheLine) float sums[kRowsAtOnce * 4 * kLanes];
  if (s.rows == 1 && p.width == width && s.cell.operand == Dtype::f32) {
    (s.cell.gates == 4 ? multiply_one_row<4>
                       : multiply_one_row<3>)(static_cast<const float*>(s.last.data), p.steps,
                                              packed + block * p.block_floats, sums);
    return finish_block(s, sums, width, kLanes, {0, 1}, first);
  }
  const int64_t bytes = p.block_floats * kStepBytes;
  Prefetch prefetch = prefetch_of(packed, p.blocks * bytes, next * bytes, s.rows > 2 ? bytes : 0,
                                  p.steps * tiles_in(s.rows, p.width));
  const Pieces bands(s.rows, kRowsAtOnce);
  for (int64_t band = 0; band < bands.count; ++band) {
    const Span rows = bands[band];
    prefetch_columns(s.gates, features, {rows.first * s.cell.gates, rows.count * s.cell.gates},
                     first);
    prefetch_columns(s.history.hidden, features, rows, first);
    prefetch_columns(s.history.second, features, rows, first);
    for (int64_t i = 0; i < rows.count; ++i) {
      __builtin_prefetch(element(s.out, rows.first + i, first), 1, 2);
      __builtin_prefetch(element(s.next, rows.first + i, first), 1, 2);
    }
    for (int64_t part = 0; part < width; part += p.width) {
      multiply_strip({element(s.last, rows.first, 0), s.last.stride * size_of(s.last.dtype),
                      rows.count, p.steps, packed + block * p.block_floats + part * p.steps,
                      p.width, uses_pairs(s.cell.operand), sums + part, width, false},
                     prefetch);
    }
    finish_block(s, sums, width, kLanes, rows, first);
  }
}

}  // namespace

int64_t recurrent_floats(const RecurrentCell& cell, bool back) {
  const Packing p(cell);
  return back ? round_up(cell.features, kBackWidth) * cell.gates * cell.features
              : p.blocks * p.block_floats;
}

void pack_recurrent(const RecurrentCell& c, const Rows& weight, float* packed,
                    const Threads& threads) {
  const Packing p(c);
  const int workers = workers_for(threads, 8.0 * p.blocks * p.block_floats / kLanes);
  parallel(threads, workers, p.blocks, [&](Tasks& tasks) {
    float* lines = reinterpret_cast<float*>(scratch(p.steps * kVectorBytes));
    for (int64_t block; (block = tasks.next()) >= 0;) {
      const int64_t first = block * kLanes, count = min(kLanes, c.features - first);
      __builtin_memset(lines, 0, p.steps * kVectorBytes);
      for (int64_t gate = 0; gate < c.gates; ++gate) {
        convert_rows({lines, c.operand, p.steps * kStepBytes / size_of(c.operand)},
                     {element(weight, gate * c.features + first, 0), weight.dtype, weight.stride},
                     count, c.features, c.operand);
        const int64_t lane = gate * kLanes % p.width;
        float* to = packed + block * p.block_floats + (gate * kLanes - lane) * p.steps + lane;
        transpose_rows({to, Dtype::f32, p.width}, {lines, Dtype::f32, p.steps}, kLanes, p.steps);
      }
    }
  });
}

void recurrent_step(const RecurrentStep& s, const Threads& threads) {
  const Packing p(s.cell);
  const double products = s.packed ? (s.rows + 4.0) * p.block_floats / kLanes / 2 : 0;
  const Span rows = {0, s.rows};
  for_each_block(p.blocks, s.rows, products + 60.0 * s.rows, s.from_the_end, threads,
                 [&](int64_t block, int64_t next) {
                   if (s.packed) return run_block(s, p, block, next);
                   finish_block(s, s.sums + block * kLanes, s.cell.gates * s.cell.features,
                                s.cell.features, rows, block * kLanes);
                 });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
