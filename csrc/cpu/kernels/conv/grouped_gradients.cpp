// The gradients of convolutions whose groups are too narrow for a matrix product. Output channels
// lie in the lanes.

#include "cpu/gradients.h"
#include "cpu/kernels/matmul/pack.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// Pixels whose gradients stay in registers while all taps pass.
constexpr int kPixels = 8;
// Of the sums that a task keeps: half of L1.
constexpr int64_t kMostSums = 4096;
// Equal terms all round the same way, so a float's sum is cut off after this many pixels.
constexpr int64_t kLongestPiece = 4096;

// How a vector of outputs finds one input channel of each lane's group.
enum Reading { kAdjacent, kPicked, kShared };

int64_t slice_of(const Filter& f) {
  return even_piece(ceil_div(f.groups * f.outputs, kLanes),
                    max(kCacheLine / kVectorBytes, kMostSums / kLanes / (f.taps * f.inputs))) *
         kLanes;
}

int workers_of(const Convolution& c, const Threads& threads) {
  const Filter& f = c.filter;
  return workers_for(threads, double(c.batch) * c.height.output * c.width.output * f.taps *
                                  f.inputs * ceil_div(f.groups * f.outputs, kLanes));
}

class WeightWorker {
 public:
  explicit WeightWorker(const WeightGradient& g)
      : g_(g), c_(g.convolution), f_(c_.filter), slice_(slice_of(f_)) {
    const int64_t bytes = (f_.groups * max(f_.inputs, f_.outputs) + kLanes) * sizeof(float);
    carve_scratch([&](const auto& take) {
      take(zeros_, bytes);
      take(windows_, f_.taps * kPixels * sizeof(char*));
      take(sums_, slice_ * f_.taps * f_.inputs * sizeof(float));
    });
    __builtin_memset(zeros_, 0, bytes);
  }

  template <Dtype kDtype, Reading kReading>
  void run(int64_t task) {
    const int64_t outputs = f_.groups * f_.outputs, length = f_.taps * f_.inputs;
    const int64_t slices = ceil_div(outputs, slice_), piece = task / slices;
    const int64_t first = task % slices * slice_, end = min(outputs, first + slice_);
    const int64_t pixels = c_.batch * c_.height.output * c_.width.output;
    const int64_t last = pixels * (piece + 1) / g_.pieces;
    __builtin_memset(sums_, 0, slice_ * length * sizeof(float));
    for (int64_t pixel = pixels * piece / g_.pieces; pixel < last; pixel += kPixels) {
      find_windows({pixel, min(kPixels, last - pixel)});
      for (int64_t j = first; j < end; j += kLanes) {
        if (kReading == kAdjacent && j * size_of(kDtype) % kCacheLine == 0) {
          for (int64_t i = 0; i < ahead_count_; ++i)
            __builtin_prefetch(element(ahead_[i], kDtype, j), 0, 2);
        }
        const int64_t inputs_left = (f_.groups - j / f_.outputs) * f_.inputs;
        float* sums = sums_ + (j - first) * length;
        j + kLanes <= end && (kReading == kShared || inputs_left >= kLanes)
            ? add<kDtype, kReading>(j, kLanes, kLanes, sums)
            : add<kDtype, kReading>(j, end - j, inputs_left, sums);
      }
    }
    for (int64_t j = first; j < end; ++j) {
      const float* from = sums_ + (j - first) / kLanes * kLanes * length + j % kLanes;
      float* to = g_.out + (piece * outputs + j) * length;
      for (int64_t i = 0; i < length; ++i) to[i] = from[i * kLanes];
    }
  }

 private:
  void find_windows(Span pixels) {
    const Axis down = c_.height, across = c_.width;
    const int64_t pixel_bytes = f_.groups * f_.inputs * size_of(c_.input_dtype);
    int64_t x = pixels.first % across.output, y = pixels.first / across.output % down.output;
    int64_t image = pixels.first / across.output / down.output;
    for (int64_t p = 0; p < kPixels; ++p) {
      const bool is_there = p < pixels.count;
      gradients_[p] = is_there ? element(g_.gradient, c_.input_dtype,
                                         (pixels.first + p) * f_.groups * f_.outputs)
                               : zeros_;
      const char** window = windows_ + p;
      const int64_t left = x * across.stride - across.padding;
      for (int64_t i = 0, row = y * down.stride - down.padding; i < down.kernel;
           ++i, row += down.dilation) {
        const uint64_t width = is_there && row >= 0 && row < down.input ? across.input : 0;
        int64_t at = ((image * down.input + row) * across.input + left) * pixel_bytes;
        for (int64_t k = 0, column = left; k < across.kernel; ++k, column += across.dilation) {
          *window = uint64_t(column) < width ? static_cast<const char*>(c_.input) + at : zeros_;
          window += kPixels;
          at += across.dilation * pixel_bytes;
        }
      }
      if (++x < across.output) continue;
      x = 0;
      if (++y == down.output) y = 0, ++image;
    }
    // The windows move on evenly, and only their last rows and columns are new.
    const int64_t step = 2 * kPixels * pixel_bytes;
    ahead_count_ = 0;
    if (image + 1 >= c_.batch && y + 2 + 2 * kPixels / across.output >= down.output) return;
    for (int64_t p = 0; p < kPixels; ++p) {
      ahead_[ahead_count_++] = gradients_[p] + step;
      for (int64_t i = max(0, down.kernel - min(down.stride, 2)); i < down.kernel; ++i) {
        for (int64_t k = max(0, across.kernel - min(across.stride, 2)); k < across.kernel; ++k) {
          const char* pixel = windows_[(i * across.kernel + k) * kPixels + p];
          if (pixel != zeros_) ahead_[ahead_count_++] = pixel + step * across.stride;
        }
      }
    }
  }

  template <Dtype kDtype, Reading kReading>
  INTEL_EXT_INLINE void add(int64_t output, int64_t count, int64_t readable, float* sums) const {
    const int64_t inputs = kReading == kAdjacent ? 1 : f_.inputs;
    const int64_t channel = kReading == kAdjacent ? output : output / f_.outputs * inputs;
    const Ints starts = kReading == kPicked
                            ? (lane_numbers() >> __builtin_ctz(f_.outputs)) * int32_t(inputs)
                            : Ints{};
    Vec g[kPixels];
    INTEL_EXT_UNROLL
    for (int p = 0; p < kPixels; ++p)
      g[p] = load(element(gradients_[p], kDtype, output), kDtype, count);
    const char* const* end = windows_ + f_.taps * kPixels;
    for (const char* const* window = windows_; window != end; window += kPixels) {
      for (int32_t i = 0; i < inputs; ++i, sums += kLanes) {
        Vec halves[2] = {load(sums), Vec{}};
        INTEL_EXT_UNROLL
        for (int p = 0; p < kPixels; ++p) {
          Vec x;
          if constexpr (kReading == kShared) {
            const char* from = element(window[p], kDtype, channel + i);
            x = splat(kDtype == Dtype::f32 ? *reinterpret_cast<const float*>(from)
                                           : load(from, kDtype, 1)[0]);
          } else {
            x = load(element(window[p], kDtype, channel), kDtype, readable);
            if constexpr (kReading == kPicked) x = pick_lanes(x, starts + i);
          }
          halves[p % 2] += g[p] * x;
        }
        store(sums, halves[0] + halves[1]);
      }
    }
  }

  const WeightGradient& g_;
  const Convolution& c_;
  const Filter f_;
  const int64_t slice_;  // output channels in a task
  char* zeros_;
  const char** windows_;  // [tap][pixel]
  const char* gradients_[kPixels];
  const char* ahead_[5 * kPixels];  // pixels that will soon be read for the first time
  int64_t ahead_count_;
  float* sums_;  // [vector of outputs][tap][input][lane]
};

// The taps of an axis that read one input position, and the outputs for which they do.
struct Readers {
  static constexpr int kMost = 8;
  int32_t count, taps[kMost], outputs[kMost];
};

Readers readers_of(const Axis& a, int64_t position) {
  Readers r = {};
  for (int32_t tap = 0; tap < a.kernel; ++tap) {
    const int64_t start = position + a.padding - tap * a.dilation;
    if (start < 0 || start % a.stride || start / a.stride >= a.output) continue;
    r.taps[r.count] = tap;
    r.outputs[r.count++] = start / a.stride;
  }
  return r;
}

template <Dtype kDtype>
void spread_row(const InputGradient g, int64_t row, const Readers* columns) {
  const Convolution& c = g.convolution;
  const int64_t channels = c.filter.groups, taps = c.filter.taps;
  const Readers down = readers_of(c.height, row % c.height.input);
  const int64_t first_row = row / c.height.input * c.height.output;
  for (int64_t x = 0; x < c.width.input; ++x) {
    const Readers& across = columns[x];
    char* out = element(g.out, kDtype, (row * c.width.input + x) * channels);
    const auto vectors = [&]<int kVectors>(int64_t first, int64_t count) INTEL_EXT_ALWAYS {
      Vec sums[1][kVectors] = {};
      for (int y = 0; y < down.count; ++y) {
        const int64_t start = (first_row + down.outputs[y]) * c.width.output * channels + first;
        const float* weights = static_cast<const float*>(c.packed) + first * taps +
                               down.taps[y] * c.width.kernel * kLanes;
        for (int k = 0; k < across.count; ++k) {
          const char* from = element(g.gradient, kDtype, start + across.outputs[k] * channels);
          const float* w = weights + across.taps[k] * kLanes;
          INTEL_EXT_EACH_SUM(
              sums, sum += load(element(from, kDtype, j), kDtype, count) * load(w + j * taps));
        }
      }
      INTEL_EXT_EACH_SUM(sums, store(element(out, kDtype, first + j), sum, kDtype, count));
    };
    int64_t j = 0;
    for (; j + 4 * kLanes <= channels; j += 4 * kLanes) vectors.template operator()<4>(j, kLanes);
    for (; j + kLanes <= channels; j += kLanes) vectors.template operator()<1>(j, kLanes);
    if (j < channels) vectors.template operator()<1>(j, channels - j);
  }
}

}  // namespace

int64_t grouped_gradient_pieces(const Convolution& c, const Threads& threads) {
  const Filter& f = c.filter;
  if (!is_depthwise(f) && (f.outputs % kLanes || f.inputs * f.taps > kMostSums / kLanes)) return 0;
  const int64_t pixels = c.batch * c.height.output * c.width.output;
  const int64_t wanted =
      ceil_div(4 * workers_of(c, threads), ceil_div(f.groups * f.outputs, slice_of(f)));
  return max(ceil_div(pixels, kLongestPiece), min(wanted, ceil_div(pixels, 16 * kPixels)));
}

void grouped_weight_gradient(const WeightGradient& g, const Threads& threads) {
  const Filter& f = g.convolution.filter;
  const int64_t count = g.pieces * ceil_div(f.groups * f.outputs, slice_of(f));
  parallel(threads, workers_of(g.convolution, threads), count, [&](Tasks& tasks) {
    WeightWorker worker(g);
    with_dtype(g.convolution.input_dtype, [&](auto dtype) {
      constexpr Dtype kDtype = decltype(dtype)::kDtype;
      for (int64_t task; (task = tasks.next()) >= 0;) {
        f.outputs == 1       ? worker.run<kDtype, kAdjacent>(task)
        : f.outputs < kLanes ? worker.run<kDtype, kPicked>(task)
                             : worker.run<kDtype, kShared>(task);
      }
    });
  });
}

void depthwise_input_gradient(const InputGradient& g, const Threads& threads) {
  const Convolution& c = g.convolution;
  parallel(threads, workers_of(c, threads), c.batch * c.height.input, [&](Tasks& tasks) {
    Readers* columns = reinterpret_cast<Readers*>(scratch(c.width.input * sizeof(Readers)));
    for (int64_t x = 0; x < c.width.input; ++x) columns[x] = readers_of(c.width, x);
    with_dtype(c.input_dtype, [&](auto dtype) {
      for (int64_t row; (row = tasks.next()) >= 0;)
        spread_row<decltype(dtype)::kDtype>(g, row, columns);
    });
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
