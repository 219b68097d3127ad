// A linear layer on 4-bit or 8-bit weights with a scale for each group of inputs.
//
// Widening weights to floats takes longer than reading them from memory. So the input is rounded to
// bytes too, with a scale for each block, and only each block's sum is widened. A lane is an
// output, which leaves nothing to add across lanes, and one tile serves one row and many.

#include "cpu/target/bytes.h"
#include "cpu/target/copy.h"
#include "cpu/target/epilogue.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

constexpr int kPanelVectors = kPanelOutputs / kLanes;
constexpr int64_t kQuadBytes = 4 * kPanelOutputs;
constexpr int64_t kStrip = 4 * kPanelOutputs;  // outputs in a task
constexpr int kTileRows = kLanes / 2;          // which gives it eight sums
constexpr int64_t kMostRows = 64;
// Enough to cover memory's latency, and to cross a page boundary ahead of the hardware.
constexpr int64_t kAheadBytes = 2048;

struct RoundedBlock {
  int8_t levels[kBlockInputs];
  float scale;
  float sum;  // of the levels, times the scale
};

// A block that is not finite gets a scale that is not.
template <Dtype kDtype>
INTEL_EXT_INLINE void round_block(const char* from, int64_t count, RoundedBlock& to) {
  Vec x[kBlockInputs / kLanes];
  Ints peak = {};
  INTEL_EXT_UNROLL
  for (int v = 0; v < kBlockInputs / kLanes; ++v) {
    const int64_t left = count - v * kLanes;
    x[v] = left > 0 ? load(element(from, kDtype, v * kLanes), kDtype, left) : Vec{};
    const Ints size = (Ints)absolute(x[v]);
    peak = size > peak ? size : peak;
  }
  const float finest = largest_lane((Vec)peak) * (1.f / 127);
  const float scale = finest < kLeastScale ? kLeastScale : finest;
  Bits sum = {};
  INTEL_EXT_UNROLL
  for (int v = 0; v < kBlockInputs / kLanes; ++v) {
    const Ints levels = to_nearest(x[v] * (1 / scale));
    store_bytes<true>(to.levels + v * kLanes, levels);
    sum += (Bits)levels;
  }
  to.scale = scale;
  to.sum = sum_lanes(to_floats((Ints)sum)) * scale;
}

// One panel of the weight.
struct Panel {
  Panel(const WeightOnlyLinear& l, int64_t index)
      : blocks(ceil_div(l.inputs, kBlockInputs)), group_blocks(l.group_size / kBlockInputs) {
    const int64_t bytes = blocks * kBlockInputs * kPanelOutputs * l.bits / 8;
    const int64_t first_group = index * ceil_div(blocks, group_blocks) * kPanelOutputs;
    levels = l.levels + index * bytes;
    scales = l.scales + first_group;
    zeros = l.zeros ? l.zeros + first_group : nullptr;
    ahead = min(kAheadBytes, (ceil_div(l.outputs, kPanelOutputs) - 1 - index) * bytes);
  }

  int64_t blocks;
  int64_t group_blocks;
  const uint8_t* levels;
  const uint16_t* scales;
  const uint8_t* zeros;
  int64_t ahead;
};

// The sums of products of one block. With `kQuads`, 8-bit levels are taken 128 too high.
template <int kBits, bool kQuads, int kRows>
INTEL_EXT_INLINE void block_products(Ints (&dots)[kRows][kPanelVectors], const uint8_t* levels,
                                     const RoundedBlock* input, int64_t row_blocks) {
  INTEL_EXT_UNROLL
  for (int quad = 0; quad < kBlockInputs / 4; ++quad) {
    Ints w[kPanelVectors];
    INTEL_EXT_UNROLL
    for (int j = 0; j < kPanelVectors; ++j) {
      w[j] = load_ints(levels + quad * kBits / 8 * kQuadBytes + j * kVectorBytes);
      if (kBits == 4) w[j] = (Ints)((Bits)w[j] >> quad % 2 * 4) & 0x0f0f0f0f;
      if (kBits == 8 && kQuads) w[j] ^= ~0x7f7f7f7f;
      w[j] = pinned(w[j]);
    }
    INTEL_EXT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Ints x = broadcast_quad(input[i * row_blocks].levels + 4 * quad);
      INTEL_EXT_UNROLL
      for (int j = 0; j < kPanelVectors; ++j) {
        const Ints sum = quad == 0 ? Ints{} : dots[i][j];
        // With four bits, a whole block fits in 16: 16 * 15 * 127 is below 2^15.
        dots[i][j] = pinned(kQuads       ? add_quads(sum, w[j], x)
                            : kBits == 4 ? add_shorts(sum, pair_products(w[j], x))
                                         : sum + signed_quad_products(w[j], x));
      }
    }
  }
}

// `rows` rows of `input`, by the tallest tiles that fit.
template <int kBits, bool kQuads, int kRows = kTileRows>
void multiply_rounded(const Panel& shared, const RoundedBlock* input, int64_t rows, float* out) {
  constexpr int64_t kBlockBytes = kBlockInputs * kPanelOutputs * kBits / 8;
  const Panel p = shared;
  for (; rows >= kRows; rows -= kRows, input += kRows * p.blocks, out += kRows * kStrip) {
    Vec sums[kRows][kPanelVectors];
    INTEL_EXT_EACH_SUM(sums, sum = Vec{});
    const uint8_t* levels = p.levels;
    for (int64_t block = 0, group = 0, left = p.group_blocks; block < p.blocks; ++block) {
      INTEL_EXT_UNROLL
      for (int at = 0; at < kBlockBytes; at += kCacheLine)
        __builtin_prefetch(levels + p.ahead + at);
      Ints dots[kRows][kPanelVectors];
      block_products<kBits, kQuads>(dots, levels, input + block, p.blocks);
      INTEL_EXT_UNROLL
      for (int j = 0; j < kPanelVectors; ++j) {
        const Vec scale = load(p.scales + group + j * kLanes, Dtype::bf16);
        const Vec zero = kBits == 4 ? load_bytes(p.zeros + group + j * kLanes) : splat(128);
        INTEL_EXT_UNROLL
        for (int i = 0; i < kRows; ++i) {
          const RoundedBlock& x = input[i * p.blocks + block];
          Vec dot =
              to_floats(kBits == 4 && !kQuads ? widen_pairs(dots[i][j]) : dots[i][j]) * x.scale;
          if (kBits == 4 || kQuads) dot -= zero * x.sum;
          sums[i][j] += dot * scale;
        }
      }
      levels += kBlockBytes;
      if (--left == 0) left = p.group_blocks, group += kPanelOutputs;
    }
    INTEL_EXT_EACH_SUM(sums, store(out + i * kStrip + j, sum));
  }
  if constexpr (kRows > 1) {
    if (rows > 0) multiply_rounded<kBits, kQuads, kRows / 2>(p, input, rows, out);
  }
}

// For an input that stays in floats, a slab of the panel is widened for the float layers' tile.
constexpr int64_t kSlabBlocks = 8;
constexpr int64_t kFloatWidth = min(kPanelOutputs, kMaxVectors* kLanes);

// Writes [input][kFloatWidth] for the outputs from `lane` on.
template <int kBits>
void widen(const Panel p, Span blocks, int64_t lane, float* to) {
  for (int64_t block = blocks.first; block < blocks.first + blocks.count; ++block) {
    for (int64_t j = 0; j < kFloatWidth; j += kLanes) {
      const int64_t group = block / p.group_blocks * kPanelOutputs + lane + j;
      const Vec scale = load(p.scales + group, Dtype::bf16);
      const Vec zero = kBits == 4 ? load_bytes(p.zeros + group) : Vec{};
      INTEL_EXT_UNROLL
      for (int k = 0; k < kBlockInputs; ++k) {
        const Bits quad = (Bits)load(p.levels + (block * kBits + k / 4 * kBits / 8) * kQuadBytes +
                                     4 * (lane + j));
        const Ints level = kBits == 4 ? (Ints)(quad >> (k % 4 * 8 + k / 4 % 2 * 4) & 15)
                                      : (Ints)(quad << (24 - k % 4 * 8)) >> 24;
        store(to + k * kFloatWidth + j, (to_floats(level) - zero) * scale);
      }
    }
    to += kBlockInputs * kFloatWidth;
  }
}

class Worker {
 public:
  Worker(const WeightOnlyLinear& l, int64_t most_rows)
      : l_(l), blocks_(ceil_div(l.inputs, kBlockInputs)) {
    carve_scratch([&](const auto& take) {
      take(sums_, most_rows * kStrip * sizeof(float));
      take(rounded_, l.rounds_input ? most_rows * blocks_ * sizeof(RoundedBlock) : 0);
      take(floats_, l.rounds_input ? 0 : most_rows * l.inputs * sizeof(float));
      take(widened_, l.rounds_input ? 0 : kSlabBlocks * kBlockInputs * kFloatWidth * sizeof(float));
    });
  }

  // Returns [row][kStrip].
  const float* multiply(const Region& r) {
    if (r.row != first_row_) enter({first_row_ = r.row, r.rows});
    for (int64_t j = 0; j < r.columns; j += kPanelOutputs) {
      const Panel panel(l_, (r.column + j) / kPanelOutputs);
      l_.bits == 4 ? multiply<4>(panel, r.rows, sums_ + j) : multiply<8>(panel, r.rows, sums_ + j);
    }
    return sums_;
  }

 private:
  void enter(Span rows) const {
    const Rows input = {element(l_.input, rows.first, 0), l_.input.dtype, l_.input.stride};
    if (!l_.rounds_input)
      return convert_rows({floats_, Dtype::f32, l_.inputs}, input, rows.count, l_.inputs,
                          Dtype::f32);
    with_dtype(input.dtype, [&](auto dtype) {
      for (int64_t i = 0; i < rows.count; ++i) {
        for (int64_t k = 0; k < l_.inputs; k += kBlockInputs) {
          round_block<decltype(dtype)::kDtype>(element(input, i, k), l_.inputs - k,
                                               rounded_[i * blocks_ + k / kBlockInputs]);
        }
      }
    });
  }

  template <int kBits>
  void multiply(const Panel& panel, int64_t rows, float* sums) const {
    if (l_.rounds_input) {
      // The portable pairs are quicker than the portable quads, and the test-only target has these.
      const bool quads = kLanes > 4 && uses_quads();
      return quads ? multiply_rounded<kBits, (kLanes > 4)>(panel, rounded_, rows, sums)
                   : multiply_rounded<kBits, false>(panel, rounded_, rows, sums);
    }
    for (int64_t block = 0; block < blocks_; block += kSlabBlocks) {
      const int64_t k = block * kBlockInputs;
      for (int64_t lane = 0; lane < kPanelOutputs; lane += kFloatWidth) {
        widen<kBits>(panel, {block, min(kSlabBlocks, blocks_ - block)}, lane, widened_);
        multiply_strip({floats_ + k, l_.inputs * kStepBytes, rows,
                        min(kSlabBlocks * kBlockInputs, l_.inputs - k), widened_, kFloatWidth,
                        false, sums + lane, kStrip, block > 0});
      }
    }
  }

  const WeightOnlyLinear& l_;
  const int64_t blocks_;
  float* sums_;
  RoundedBlock* rounded_;
  float* floats_;
  float* widened_;
  int64_t first_row_ = -1;
};

}  // namespace

void weight_only_linear(const WeightOnlyLinear& l, const Epilogue& epilogue,
                        const Threads& threads) {
  const int64_t row_bytes = l.rounds_input ? l.inputs * 5 / 4 : l.inputs * 4;
  const int64_t most = clamp(l2_bytes() / 2 / row_bytes, 4 * kTileRows, kMostRows);
  const int64_t block_rows = round_up(even_piece(l.rows, most), kTileRows);
  const int64_t strips = ceil_div(l.outputs, kStrip);
  const Finish finish = finish_for(epilogue);
  const int workers =
      workers_for(threads, double(l.outputs) * l.inputs / kLanes / 4 * (l.rows + 4));
  parallel(threads, workers, ceil_div(l.rows, block_rows) * strips, [&](Tasks& tasks) {
    Worker worker(l, block_rows);
    for (int64_t task; (task = tasks.next()) >= 0;) {
      const int64_t row = task / strips * block_rows, column = task % strips * kStrip;
      const Region region = {row, column, min(block_rows, l.rows - row),
                             min(kStrip, l.outputs - column)};
      finish(epilogue, worker.multiply(region), kStrip, region);
    }
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
