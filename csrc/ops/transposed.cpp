// The results that leave one residue when their position is divided by the stride are a *phase*.
// Each is an ordinary convolution, with a stride of 1, by some of the taps in reverse.

#include "ops/transposed.h"

#include "cpu/table.h"
#include "ops/host.h"
#include "ops/layout.h"
#include "ops/packed_layer.h"

namespace intel_ext::ops {
namespace {

// Each is a start of the threads, and has a copy of its taps.
constexpr int64_t kMostPhases = 64;

struct Phase {
  Phase() = default;
  // `whole` has the transposed convolution's sizes.
  Phase(const cpu::Axis& whole, int64_t residue)
      : first_tap((residue + whole.padding) % whole.stride) {
    const auto pieces = [&](int64_t total) { return (total + whole.stride - 1) / whole.stride; };
    const int64_t taps = pieces(whole.kernel - first_tap), outputs = pieces(whole.output - residue);
    const int64_t span = (taps - 1) * whole.dilation;
    const int64_t low = (residue + whole.padding) / whole.stride - span;
    skipped = std::max<int64_t>(low, 0);
    const int64_t inputs = taps > 0 ? std::min(low + outputs + span, whole.input) - skipped : 0;
    axis = {inputs, outputs, taps, 1, skipped - low, whole.dilation, whole.input_stride};
  }

  int64_t first_tap = 0;
  int64_t skipped = 0;  // of the input's first positions
  cpu::Axis axis;
};

// [groups * outputs of a group, inputs of a group, ...], channels-last.
at::Tensor turned_weight(const at::Tensor& weight, int64_t groups) {
  const int64_t inputs = weight.size(0) / groups;
  at::DimVector sizes(weight.sizes().slice(1));
  sizes[0] *= groups;
  sizes.push_back(inputs);
  return to_channels_last(to_channels_first(weight).view({groups, inputs, -1}))
      .transpose(1, 2)
      .view(sizes)
      .movedim(-1, 1);
}

template <class Rows>
void skip_rows(Rows& rows, int64_t count) {
  const int64_t bytes = count * rows.stride * c10::elementSize(scalar_type_of(rows.dtype));
  if (rows.data) rows.data = const_cast<char*>(static_cast<const char*>(rows.data)) + bytes;
}

}  // namespace

bool has_phases(at::IntArrayRef stride, at::IntArrayRef dilation, int64_t axes) {
  double phases = 1;
  for (int64_t i = 0; i < axes && !stride.empty() && !dilation.empty(); ++i) {
    if (stride[i % stride.size()] > 1 && dilation[i % dilation.size()] > 1) return false;
    phases *= stride[i % stride.size()];
  }
  return phases <= kMostPhases;
}

void convolve_transposed(const Transposed& t, const Tail& tail, Emitter& emit) {
  at::DimVector turned_sizes(t.weight.sizes());
  turned_sizes[0] = t.weight.size(1) * t.groups;
  turned_sizes[1] = t.weight.size(0) / t.groups;
  const cpu::Convolution whole =
      describe_convolution(t.input, turned_sizes, t.sizes, t.shape, t.groups, *t.policy.dtype);
  const std::array<cpu::Axis, 3> axes = {whole.depth, whole.height, whole.width};
  const int64_t phases = axes[0].stride * axes[1].stride * axes[2].stride;
  const int64_t row = axes[2].output, slice = axes[1].output * row;

  at::Tensor turned;
  for (int64_t index = 0; index < phases; ++index) {
    const int64_t residues[] = {index / (axes[1].stride * axes[2].stride),
                                index / axes[2].stride % axes[1].stride, index % axes[2].stride};
    std::array<Phase, 3> own;
    Form variant = {};
    int64_t skipped = 0;
    bool has_outputs = true, has_inputs = true;
    for (size_t i = 0; i < own.size(); ++i) {
      own[i] = {axes[i], residues[i]};
      has_outputs &= own[i].axis.output > 0;
      has_inputs &= own[i].axis.input > 0;
      skipped += own[i].skipped * axes[i].input_stride;
      variant.sizes[i] = axes[i].stride;
      variant.phase = variant.phase * axes[i].stride + own[i].first_tap;
    }
    if (!has_outputs) continue;

    cpu::Convolution c = whole;
    if (has_inputs) {
      c.input = static_cast<const char*>(c.input) + skipped * t.input.element_size();
    } else {  // the epilogue of zeros, which one tap on nothing but padding gives
      for (Phase& phase : own) phase.axis = {1, phase.axis.output, 1, 1, phase.axis.output, 1, 0};
      c.filter.inputs = 1;
      variant.phase = phases;
    }
    std::tie(c.depth, c.height, c.width) = std::tie(own[0].axis, own[1].axis, own[2].axis);
    c.batch = t.sizes[0] * c.depth.output;
    c.filter.taps = c.depth.kernel * c.height.kernel * c.width.kernel;
    c.filter.needs_panels |= phases > 1 || !has_inputs;
    c.winograd = t.policy.winograd;
    if (phases > 1) {
      c.placement = {axes[2].stride, axes[1].stride * row, axes[0].stride * slice,
                     axes[0].output * slice};
    }
    Tail shifted = tail;
    const int64_t first = residues[0] * slice + residues[1] * row + residues[2];
    skip_rows(shifted.epilogue.before, first);
    skip_rows(shifted.epilogue.after, first);
    skip_rows(shifted.epilogue.out, first);

    const auto pack = [&](void* to) {
      if (!has_inputs) return (void)std::memset(to, 0, kernels().packed_bytes(c.filter));
      if (!turned.defined()) turned = turned_weight(t.weight, t.groups);
      at::Tensor taps = turned;
      at::DimVector flipped;
      for (int64_t i = 3 - t.shape.axes; i < 3; ++i) {
        taps = taps.slice(i - 3, own[i].first_tap, {}, axes[i].stride);
        if (taps.size(i - 3) > 1) flipped.push_back(i - 3);
      }
      pack_weight(c.filter, to_channels_last(flipped.empty() ? taps : taps.flip(flipped)), to);
    };
    run_packed(c, shifted, t.weight, t.policy.prepack, pack, emit, variant);
  }
}

}  // namespace intel_ext::ops
