#include "cpu/kernels/matmul/scaled_weights.h"

#include "cpu/kernels/conv/winograd_filters.h"
#include "cpu/kernels/isa/bytes.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// Weights are squared at this multiple of their share of their output's largest, so that none
// underflows that bf16 could still tell from zero beside it.
constexpr float kLift = 0x1p40f;
constexpr int64_t kInputsAtOnce = 32;
// Beside the usual size of its input's weights, one below this share is *faint*: it keeps fewer
// digits than in bf16. Of random weights 1% are. Where most of an input's or an output's are, a few
// others have set its scale, and those may meet nothing but zeros.
constexpr float kFaint = 0x1p-6f;
// Below this it is a *hole*, as in a mask or a pruned layer, whose users rely on what an output
// never reads. A far larger input there would set the scale, and drown what it does read.
constexpr float kHole = 0x1p-24f;

template <Dtype kDtype>
class Scaler {
 public:
  Scaler(const Filter& f, Method method, const void* packed, void* scaled, const Threads& threads)
      : f_(f),
        layout_(f, method),
        packed_(packed),
        scaled_(static_cast<char*>(scaled)),
        balance_(const_cast<float*>(layout_.balance(scaled))),
        vectors_(layout_.panels.padded_outputs / kLanes),
        threads_(threads) {}

  bool run() const {
    // The scaled weights' room is free until the last step.
    float* const units = reinterpret_cast<float*>(scaled_);
    for_all(vectors_, [&](int64_t vector) {
      store(units + vector * kLanes, unit_of(vector));
      return true;
    });
    int64_t live = 0, holes = 0;
    for (int64_t output = 0; output < f_.outputs; ++output) live += units[output] > 0;
    const auto balance_inputs = [&](int64_t i) {
      const Span inputs = {i * kInputsAtOnce, min(kInputsAtOnce, f_.inputs - i * kInputsAtOnce)};
      find_balance(inputs, units);
      return inputs_are_even(inputs, units, live, holes);
    };
    // Weights that have ever been fp16 have some by chance, where they underflowed.
    const int64_t most_holes = live * f_.taps * f_.inputs >> 15;
    const int64_t blocks = layout_.blocks.count;
    return for_all(ceil_div(f_.inputs, kInputsAtOnce), balance_inputs) && holes <= most_holes &&
           for_all(vectors_, [&](int64_t i) { return outputs_are_even(i, units, live); }) &&
           for_all(vectors_ * blocks,
                   [&](int64_t i) { return scale_block(i / blocks, i % blocks); });
  }

 private:
  template <class Work>
  bool for_all(int64_t count, const Work& work) const {
    struct Worker {
      const Work& run;
    };
    const int workers = workers_for(threads_, 4.0 * vectors_ * f_.taps * f_.inputs);
    return parallel_while(threads_, workers, count, [&] { return Worker{work}; });
  }

  // The usual size of the weights there, times their units.
  float usual(int64_t tap, int64_t input, float per_output) const {
    const bool shared = layout_.planes > 1;
    return balance_[shared ? input : tap * f_.inputs + input] * (shared ? kLift / 3 : kLift) *
           per_output;
  }

  // Also counts their holes.
  bool inputs_are_even(Span inputs, const float* units, int64_t live, int64_t& all_holes) const {
    const float per_output = 1 / __builtin_sqrtf(max(live, 1));
    for (int64_t tap = 0; tap < f_.taps; ++tap) {
      Ints faint[kInputsAtOnce] = {}, holes[kInputsAtOnce] = {};
      float sizes[kInputsAtOnce];
      for (int64_t i = 0; i < inputs.count; ++i)
        sizes[i] = usual(tap, inputs.first + i, per_output);
      for (int64_t vector = 0; vector < vectors_; ++vector) {
        const auto weights = weights_of(vector);
        const Vec unit = load(units + vector * kLanes);
        const Vec floor = unit > 0.f ? Vec{} : splat(kInfinity);
        for (int64_t i = 0; i < inputs.count; ++i) {
          const Vec size = absolute(weights(tap, inputs.first + i)) * unit + floor;
          faint[i] -= size < kFaint * sizes[i];
          holes[i] -= size < kHole * sizes[i];
        }
      }
      for (int64_t i = 0; i < inputs.count; ++i) {
        const int64_t found = sum_lanes(to_floats(holes[i]));
        if (found) __atomic_add_fetch(&all_holes, found, __ATOMIC_RELAXED);
        if (!(sizes[i] < kInfinity) || found > 2 + live / 2048 ||
            sum_lanes(to_floats(faint[i])) > live / 2 + 2) {
          return false;
        }
      }
    }
    return true;
  }

  bool outputs_are_even(int64_t vector, const float* units, int64_t live) const {
    const float per_output = kFaint / __builtin_sqrtf(max(live, 1));
    const auto weights = weights_of(vector);
    const Vec unit = load(units + vector * kLanes);
    Ints faint = {};
    for (int64_t tap = 0; tap < f_.taps; ++tap) {
      for (int64_t i = 0; i < f_.inputs; ++i)
        faint -= absolute(weights(tap, i)) * unit < usual(tap, i, per_output);
    }
    return !any_lane(unit > 0.f && to_floats(faint) > 0.5f * (f_.taps * f_.inputs));
  }

  PackedVector<kDtype> weights_of(int64_t vector) const {
    return {layout_.panels, packed_, vector * kLanes};
  }

  // Each output counts alike in the balance, since a norm may follow. It is zero for one of zeros.
  Vec unit_of(int64_t vector) const {
    const auto weights = weights_of(vector);
    Vec peak = {};
    for (int64_t tap = 0; tap < f_.taps; ++tap) {
      for (int64_t i = 0; i < f_.inputs; ++i) peak = at_least(absolute(weights(tap, i)), peak);
    }
    return peak == 0.f ? Vec{} : kLift / at_least(peak, splat(0x1p-80f));
  }

  // Winograd has one for all taps. It is zero only for weights that are.
  void find_balance(Span inputs, const float* units) const {
    const int64_t taps_at_once = layout_.planes > 1 ? f_.taps : 1;
    for (int64_t first = 0; first < f_.taps; first += taps_at_once) {
      Vec squares[kInputsAtOnce] = {};
      for (int64_t vector = 0; vector < vectors_; ++vector) {
        const auto weights = weights_of(vector);
        const Vec unit = load(units + vector * kLanes);
        for (int64_t tap = first; tap < first + taps_at_once; ++tap) {
          for (int64_t i = 0; i < inputs.count; ++i) {
            const Vec w = weights(tap, inputs.first + i), lifted = w * unit;
            squares[i] += lifted * lifted + (w == 0.f ? Vec{} : splat(0x1p-80f));
          }
        }
      }
      for (int64_t i = 0; i < inputs.count; ++i) {
        balance_[first * f_.inputs + inputs.first + i] =
            __builtin_sqrtf(sum_lanes(squares[i])) * (1 / kLift);
      }
    }
  }

  // Returns false if a weight is too large.
  bool scale_block(int64_t vector, int64_t block) const {
    const Span span = layout_.blocks[block];
    const int64_t plane_floats = span.count * kLanes + 16;
    const int64_t at_once = min(layout_.planes, winograd::kPlanesAtOnce);
    float* const floats = reinterpret_cast<float*>(scratch(at_once * plane_floats * sizeof(float)));
    const auto weights = weights_of(vector);
    const auto inverse = [&](int64_t k) {
      return balance_[span.first + k] > 0 ? 1 / balance_[span.first + k] : 0;
    };
    const Panels& panels = layout_.panels;
    const int64_t panel = vector * kLanes / panels.width, lane = vector * kLanes % panels.width;
    Ints too_large = {};
    for (int64_t plane = 0; plane < layout_.planes; ++plane) {
      if (layout_.planes == 1) {
        int64_t tap = span.first / f_.inputs, i = span.first % f_.inputs;
        for (int64_t k = 0; k < span.count; ++k) {
          store(floats + k * kLanes, weights(tap, i) * inverse(k));
          if (++i == f_.inputs) i = 0, ++tap;
        }
      } else if (plane % at_once == 0) {
        winograd::with_planes_from(plane, [&]<int kPair>() {
          for (int64_t k = 0; k < span.count; ++k) {
            const float factor = inverse(k);
            winograd::transform_taps<kPair>(
                [&](int tap) { return weights(tap, span.first + k) * factor; }, floats + k * kLanes,
                plane_floats);
          }
        });
      }
      float* to = reinterpret_cast<float*>(scaled_ + layout_.offset(panel, block, plane)) + lane;
      scale_lanes(floats + plane % at_once * plane_floats, kLanes, span.count, to,
                  panels.width_of(panel));
      too_large |= !(load(to) < 0x1p40f);
    }
    return !any_lane(too_large);
  }

  const Filter& f_;
  const ScaledPanels layout_;
  const void* const packed_;
  char* const scaled_;
  float* const balance_;
  const int64_t vectors_;
  const Threads& threads_;
};

}  // namespace

int64_t scaled_bytes(const Filter& f, Method method) {
  const ScaledPanels layout(f, method);
  return layout.weight_bytes + layout.blocks.total * sizeof(float);
}

bool scale_weights(const Filter& f, Method method, const void* packed, void* scaled,
                   const Threads& threads) {
  if (method == Method::int16_winograd && !winograd::has_mixed_taps(f, packed)) return false;
  bool suits = false;
  with_dtype(f.compute, [&](auto dtype) {
    suits = Scaler<decltype(dtype)::kDtype>(f, method, packed, scaled, threads).run();
  });
  return suits;
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
