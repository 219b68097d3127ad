// A linear layer on 4-bit or 8-bit weights with a scale for each group of inputs.
//
// Widening weights to floats takes longer than reading them from memory. So the input is rounded to
// integers too, with a scale for each block, and only each block's sum is widened. A lane is an
// output, which leaves nothing to add across lanes, and one tile serves one row and many.

#include "cpu/kernels/isa/bytes.h"
#include "cpu/kernels/isa/copy.h"
#include "cpu/kernels/matmul/epilogue.h"
#include "cpu/kernels/matmul/strips.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// A core reads memory a third faster from this many places at once than from one.
constexpr int64_t kStreams = 4;
constexpr int64_t kStrip = kStreams * kPanelOutputs;  // outputs in a task
constexpr int kTileRows = kLanes / 2;                 // which gives it eight sums
constexpr int64_t kMostRows = 64;
// The portable pairs are quicker than the portable quads, and the test-only target has these.
constexpr bool kQuadsPay = kLanes > 4 || kHasDots;
// Enough to cover memory's latency, and to cross a page boundary ahead of the hardware. Several
// streams need half as much each.
constexpr int64_t kAheadBytes = 2048;

// For a weight of `kBits`, the input has twice as many. Bytes would cost an 8-bit weight its
// accuracy wherever one input is a hundred times its neighbours, as in GPT-2's last layer.
template <int kBits>
struct RoundedBlock {
  static constexpr int kLevelBytes = kBits / 4;
  char levels[kBlockInputs * kLevelBytes];  // with 16 bits, each quad is in the order 0, 2, 1, 3
  float scale;
  float sum;  // of the levels, times the scale
};

// A block that is not finite gets a scale that is not.
template <Dtype kDtype, int kBits>
INTEL_EXT_INLINE void round_block(const char* from, int64_t count, RoundedBlock<kBits>& to) {
  Vec x[kBlockInputs / kLanes];
  Ints peak = {};
  INTEL_EXT_UNROLL
  for (int v = 0; v < kBlockInputs / kLanes; ++v) {
    const int64_t left = count - v * kLanes;
    x[v] = left > 0 ? load(element(from, kDtype, v * kLanes), kDtype, left) : Vec{};
    const Ints size = (Ints)absolute(x[v]);
    peak = size > peak ? size : peak;
  }
  const float finest = largest_lane((Vec)peak) * (1.f / (kBits == 4 ? 127 : 32767));
  const float scale = finest < kLeastScale ? kLeastScale : finest;
  Bits sum = {};
  INTEL_EXT_UNROLL
  for (int v = 0; v < kBlockInputs / kLanes; ++v) {
    const Ints levels = to_nearest(x[v] * (1 / scale));
    if constexpr (kBits == 4) {
      store_bytes<true>(to.levels + v * kLanes, levels);
      sum += (Bits)levels;
    } else {
#define INTEL_EXT_EVEN_FIRST(i) ((i & ~3) | (i & 1) << 1 | (i & 2) >> 1)
      const Bits paired = (Bits)INTEL_EXT_SHUFFLE(levels, levels, INTEL_EXT_EVEN_FIRST);
#undef INTEL_EXT_EVEN_FIRST
      write(to.levels + 2 * v * kLanes, narrow(paired & 0xffff), kLanes);
    }
  }
  to.scale = scale;
  if (kBits == 4) to.sum = sum_lanes(to_floats((Ints)sum)) * scale;
}

// One panel of the weight.
struct Panel {
  Panel() = default;
  Panel(const WeightOnlyLinear& l, int64_t index)
      : blocks(ceil_div(l.inputs, kBlockInputs)),
        group_blocks(l.group_size / kBlockInputs),
        scale_dtype(l.scale_dtype) {
    const int64_t bytes = blocks * kBlockInputs * kPanelOutputs * l.bits / 8;
    const int64_t first_group = index * ceil_div(blocks, group_blocks) * kPanelOutputs;
    levels = l.levels + index * bytes;
    scales = l.scales + first_group;
    zeros = l.zeros ? l.zeros + first_group : nullptr;
    ahead = min(kAheadBytes / (l.rows < kTileRows ? 2 : 1),
                (l.matrices * ceil_div(l.outputs, kPanelOutputs) - 1 - index) * bytes);
    groups_ahead = ahead * 8 / l.bits / l.group_size;
  }

  // What the tile's own prefetches pass over.
  INTEL_EXT_INLINE void prefetch_start() const {
    for (int64_t at = 0; at < ahead; at += kCacheLine) __builtin_prefetch(levels + at);
    __builtin_prefetch(scales);
    if (zeros) __builtin_prefetch(zeros);
  }

  INTEL_EXT_INLINE Vec scale(int64_t index) const {
    return load(scales + index, scale_dtype == Dtype::f16 ? Dtype::f16 : Dtype::bf16);
  }

  int64_t blocks;
  int64_t group_blocks;
  Dtype scale_dtype;
  const uint8_t* levels;
  const uint16_t* scales;
  const uint8_t* zeros;
  int64_t ahead;         // bytes of levels
  int64_t groups_ahead;  // the same distance, in scales
};

// The sums of products of one block. Each step takes the low or the high halves of a vector's bytes
// with four bits, and its even or its odd bytes with eight.
template <int kBits, bool kVnni, int kRows>
INTEL_EXT_INLINE void block_products(Ints (&dots)[kRows][kPanelVectors], const uint8_t* levels,
                                     const RoundedBlock<kBits>* input, int64_t row_blocks) {
  INTEL_EXT_UNROLL
  for (int step = 0; step < 2 * kBits; ++step) {
    Ints w[kPanelVectors];
    INTEL_EXT_UNROLL
    for (int j = 0; j < kPanelVectors; ++j) {
      const Bits both = (Bits)load(levels + step / 2 * kQuadBytes + j * kVectorBytes);
      w[j] = pinned(kBits == 4 ? (Ints)(both >> step % 2 * 4) & 0x0f0f0f0f
                               : (Ints)((Shorts)(step % 2 ? both : both << 8) >> 8));
    }
    INTEL_EXT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Ints x = broadcast_quad(input[i * row_blocks].levels + 4 * step);
      INTEL_EXT_UNROLL
      for (int j = 0; j < kPanelVectors; ++j) {
        const Ints sum = step == 0 ? Ints{} : dots[i][j];
        // With four bits, a whole block fits in 16: 16 * 15 * 127 is below 2^15.
        dots[i][j] = pinned(kBits == 8 ? add_short_products<kVnni>(sum, w[j], x)
                            : kVnni    ? add_quads</*kBelow128=*/true>(sum, w[j], x)
                                       : add_shorts(sum, pair_products(w[j], x)));
      }
    }
  }
}

// `kRows` rows of `input` times `kPanels` panels, into [row][kStrip].
template <int kBits, bool kVnni, int kRows, int kPanels>
INTEL_EXT_INLINE void multiply_tile(const Panel* panels, const RoundedBlock<kBits>* input,
                                    float* out) {
  constexpr int64_t kBlockBytes = kBlockInputs * kPanelOutputs * kBits / 8;
  const int64_t blocks = panels->blocks, group_blocks = panels->group_blocks;
  Vec sums[kPanels][kRows][kPanelVectors];
  INTEL_EXT_UNROLL
  for (int n = 0; n < kPanels; ++n) INTEL_EXT_EACH_SUM(sums[n], sum = Vec{});
  for (int64_t block = 0, group = 0, left = group_blocks; block < blocks; ++block) {
    INTEL_EXT_UNROLL
    for (int n = 0; n < kPanels; ++n) {
      const Panel& p = panels[n];
      const uint8_t* levels = p.levels + block * kBlockBytes;
      INTEL_EXT_UNROLL
      for (int at = 0; at < kBlockBytes; at += kCacheLine)
        __builtin_prefetch(levels + p.ahead + at);
      __builtin_prefetch(p.scales + p.groups_ahead + group);
      if (kBits == 4) __builtin_prefetch(p.zeros + p.groups_ahead + group);
      if constexpr (kPanels > 1) asm("" : "+r"(input));  // or all its quads are kept, and spilled
      Ints dots[kRows][kPanelVectors];
      block_products<kBits, kVnni>(dots, levels, input + block, blocks);
      INTEL_EXT_UNROLL
      for (int j = 0; j < kPanelVectors; ++j) {
        const Vec scale = p.scale(group + j * kLanes);
        const Vec zero = kBits == 4 ? load_bytes(p.zeros + group + j * kLanes) : Vec{};
        INTEL_EXT_UNROLL
        for (int i = 0; i < kRows; ++i) {
          const RoundedBlock<kBits>& x = input[i * blocks + block];
          Vec dot =
              to_floats(kBits == 4 && !kVnni ? widen_pairs(dots[i][j]) : dots[i][j]) * x.scale;
          if (kBits == 4) dot -= zero * x.sum;
          sums[n][i][j] += dot * scale;
        }
      }
    }
    if (--left == 0) left = group_blocks, group += kPanelOutputs;
  }
  INTEL_EXT_UNROLL
  for (int n = 0; n < kPanels; ++n)
    INTEL_EXT_EACH_SUM(sums[n], store(out + i * kStrip + n * kPanelOutputs + j, sum));
}

// `rows` rows of `input` times `count` panels, by the tallest tiles that fit. A low tile takes
// several panels at once.
template <int kBits, bool kVnni, int kRows = kTileRows>
void multiply_rounded(const Panel* panels, int64_t count, const RoundedBlock<kBits>* input,
                      int64_t rows, float* out) {
  constexpr int kPanels = min(kStreams, kTileRows / kRows);
  const int64_t whole = rows / kRows * kRows, blocks = panels->blocks;
  for (int64_t n = 0; n < count && whole > 0;) {
    const bool are_several = kPanels > 1 && n + kPanels <= count;
    const Panel first = panels[n];
    for (int64_t row = 0; row < whole; row += kRows) {
      float* to = out + row * kStrip + n * kPanelOutputs;
      are_several
          ? multiply_tile<kBits, kVnni, kRows, kPanels>(panels + n, input + row * blocks, to)
          : multiply_tile<kBits, kVnni, kRows, 1>(&first, input + row * blocks, to);
    }
    n += are_several ? kPanels : 1;
  }
  if constexpr (kRows > 1) {
    if (whole < rows) {
      multiply_rounded<kBits, kVnni, kRows / 2>(panels, count, input + whole * blocks, rows - whole,
                                                out + whole * kStrip);
    }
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
      const Vec scale = p.scale(group);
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

template <int kBits>
class Worker {
 public:
  Worker(const WeightOnlyLinear& l, int64_t most_rows)
      : l_(l), blocks_(ceil_div(l.inputs, kBlockInputs)) {
    carve_scratch([&](const auto& take) {
      take(sums_, most_rows * kStrip * sizeof(float));
      take(rounded_, l.rounds_input ? most_rows * blocks_ * sizeof(RoundedBlock<kBits>) : 0);
      take(floats_, l.rounds_input ? 0 : most_rows * l.inputs * sizeof(float));
      take(widened_, l.rounds_input ? 0 : kSlabBlocks * kBlockInputs * kFloatWidth * sizeof(float));
    });
  }

  // Returns [row][kStrip], for `count` of a layer's panels that lie `apart`.
  const float* multiply(const WeightOnlyLinear& layer, Span rows, int64_t panel, int64_t count,
                        int64_t apart) {
    const int64_t* choices = l_.choices ? l_.choices + rows.first : nullptr;
    for (int64_t first = 0, end; first < rows.count; first = end) {
      for (end = choices ? first : rows.count; end < rows.count && choices[end] == choices[first];)
        ++end;
      const int64_t passed = choices ? choices[first] * ceil_div(layer.outputs, kPanelOutputs) : 0;
      Panel panels[kStreams];
      for (int64_t n = 0; n < count; ++n) panels[n] = Panel(layer, passed + panel + n * apart);
      if (rows.first != first_row_) {
        for (int64_t n = 0; n < count; ++n) panels[n].prefetch_start();
        enter({first_row_ = rows.first, rows.count});
      }
      float* const sums = sums_ + first * kStrip;
      const RoundedBlock<kBits>* input = rounded_ + first * blocks_;
      if (!l_.rounds_input) {
        for (int64_t n = 0; n < count; ++n)
          multiply_floats(panels[n], {first, end - first}, sums + n * kPanelOutputs);
      } else if (kQuadsPay && uses_quads()) {
        multiply_rounded<kBits, kQuadsPay>(panels, count, input, end - first, sums);
      } else {
        multiply_rounded<kBits, false>(panels, count, input, end - first, sums);
      }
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

  void multiply_floats(const Panel& panel, Span rows, float* sums) const {
    for (int64_t block = 0; block < blocks_; block += kSlabBlocks) {
      const int64_t k = block * kBlockInputs;
      for (int64_t lane = 0; lane < kPanelOutputs; lane += kFloatWidth) {
        widen<kBits>(panel, {block, min(kSlabBlocks, blocks_ - block)}, lane, widened_);
        multiply_strip({floats_ + rows.first * l_.inputs + k, l_.inputs * kStepBytes, rows.count,
                        min(kSlabBlocks * kBlockInputs, l_.inputs - k), widened_, kFloatWidth,
                        false, sums + lane, kStrip, block > 0});
      }
    }
  }

  const WeightOnlyLinear& l_;  // the first, for what they share
  const int64_t blocks_;
  float* sums_;
  RoundedBlock<kBits>* rounded_;
  float* floats_;
  float* widened_;
  int64_t first_row_ = -1;
};

template <int kBits>
void run(const WeightOnlyStage& stage, const Threads& threads) {
  const WeightOnlyLinear& l = stage.layers[0];
  const int64_t row_bytes = l.rounds_input ? l.inputs * (kBits + 1) / 4 + 1 : l.inputs * 4;
  const int64_t most = clamp(l2_bytes() / 2 / row_bytes, 4 * kTileRows, kMostRows);
  const int64_t block_rows = round_up(even_piece(l.rows, most), kTileRows);
  Finish finishes[kMostInStage];
  for (int64_t i = 0; i < stage.count; ++i) finishes[i] = finish_for(stage.epilogues[i]);
  Strips strips(stage, kStrip);
  const int workers =
      workers_for(threads, double(strips.outputs) * l.inputs / kLanes / 4 * (l.rows + 4));
  if (strips.count < 2 * workers) strips.cut(kPanelOutputs);
  // With few rows, a task's panels lie far apart, so that the next task goes on with each stream.
  const bool streams = l.rows <= kTileRows;
  parallel(threads, workers, ceil_div(l.rows, block_rows) * strips.count, [&](Tasks& tasks) {
    Worker<kBits> worker(l, block_rows);
    for (int64_t task; (task = tasks.next()) >= 0;) {
      const int64_t row = task / strips.count * block_rows, rows = min(block_rows, l.rows - row);
      strips.visit(task % strips.count, [&](int64_t i, Span outputs) {
        const WeightOnlyLinear& layer = stage.layers[i];
        const Epilogue& epilogue = stage.epilogues[i];
        const int64_t first = outputs.first / (streams ? strips.width : kPanelOutputs);
        const int64_t apart = streams ? ceil_div(layer.outputs, strips.width) : 1;
        const int64_t count = min(strips.width / kPanelOutputs,
                                  ceil_div(ceil_div(layer.outputs, kPanelOutputs) - first, apart));
        const auto region = [&](int64_t n) -> Region {
          const int64_t column = (first + n * apart) * kPanelOutputs;
          return {row, column, rows,
                  min((streams ? 1 : count) * kPanelOutputs, layer.outputs - column)};
        };
        for (int64_t n = 0; streams && n < count; ++n) {
          prefetch_region(epilogue, region(n));
          __builtin_prefetch(epilogue.scale + region(n).column);
          __builtin_prefetch(epilogue.shift + region(n).column);
        }
        const float* sums = worker.multiply(layer, {row, rows}, first, count, apart);
        for (int64_t n = 0; n < (streams ? count : 1); ++n)
          finishes[i](epilogue, sums + n * kPanelOutputs, kStrip, region(n));
        return true;
      });
    }
  });
}

}  // namespace

void weight_only_linear(const WeightOnlyStage& stage, const Threads& threads) {
  (stage.layers[0].bits == 4 ? run<4> : run<8>)(stage, threads);
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
