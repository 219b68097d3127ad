#include "cpu/target/scaled_weights.h"

#include "cpu/target/winograd_filters.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// Weights are squared at this multiple of their share of their output's largest, so that none
// underflows that bf16 could still tell from zero beside it.
constexpr float kLift = 0x1p40f;
constexpr int64_t kInputsAtOnce = 32;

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
    share_out(vectors_, [&](int64_t vector) { store(units + vector * kLanes, unit_of(vector)); });
    share_out(ceil_div(f_.inputs, kInputsAtOnce), [&](int64_t i) {
      find_balance({i * kInputsAtOnce, min(kInputsAtOnce, f_.inputs - i * kInputsAtOnce)}, units);
    });
    const Blocks& blocks = layout_.blocks;
    for (int64_t k = 0; k < blocks.total; ++k) {
      if (!(balance_[k] < kInfinity)) return false;
    }
    int64_t zeros = 0;
    bool in_range = true;
    share_out(vectors_ * blocks.count, [&](int64_t task) {
      const int64_t found = scale_block(task / blocks.count, task % blocks.count);
      if (found < 0) __atomic_store_n(&in_range, false, __ATOMIC_RELAXED);
      __atomic_add_fetch(&zeros, found, __ATOMIC_RELAXED);
    });
    return in_range && is_dense(zeros, layout_.planes * blocks.total * f_.outputs);
  }

 private:
  template <class Work>
  void share_out(int64_t count, const Work& work) const {
    const int workers = workers_for(threads_, 4.0 * vectors_ * f_.taps * f_.inputs);
    parallel(threads_, workers, count, [&](Tasks& tasks) {
      for (int64_t task; (task = tasks.next()) >= 0;) work(task);
    });
  }

  PackedVector<kDtype> weights_of(int64_t vector) const {
    return {layout_.panels, packed_, vector * kLanes};
  }

  // Each output counts alike in the balance, since a norm may follow.
  Vec unit_of(int64_t vector) const {
    const auto weights = weights_of(vector);
    Vec peak = splat(0x1p-80f);
    for (int64_t tap = 0; tap < f_.taps; ++tap) {
      for (int64_t i = 0; i < f_.inputs; ++i) peak = at_least(absolute(weights(tap, i)), peak);
    }
    return kLift / peak;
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

  // Returns how many weights became zero, or -1 if one is too large.
  int64_t scale_block(int64_t vector, int64_t block) const {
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
    Ints zeros = {}, too_large = {};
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
      zeros += scale_lanes(floats + plane % at_once * plane_floats, kLanes, span.count, to,
                           panels.width_of(panel));
      too_large |= !(load(to) < 0x1p40f);
    }
    int64_t total = 0;
    for (int i = 0; i < kLanes; ++i) total += zeros[i];
    return any_lane(too_large) ? -1 : total;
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
  return f.compute == Dtype::bf16 ? Scaler<Dtype::bf16>(f, method, packed, scaled, threads).run()
                                  : Scaler<Dtype::f16>(f, method, packed, scaled, threads).run();
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
