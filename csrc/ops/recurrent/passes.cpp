// The loops over time. Whatever does not depend on the last step is one product over many steps.

#include "ops/recurrent/passes.h"

#include <numeric>

#include "cpu/recurrence.h"
#include "cpu/table.h"
#include "ops/autograd/layer_gradients.h"
#include "ops/channel_sums.h"
#include "ops/host.h"
#include "ops/route.h"
#include "runtime/memory.h"

namespace intel_ext::ops::recurrent {
namespace {

// Without a history, the input's share is made for about this many rows at once, and stays cached.
constexpr int64_t kRowsAtOnce = 512;
// Packing the state's weight costs about as much as reading it in place does for this many rows.
constexpr int64_t kFewestRowsToPack = 24;  // at most what `RecurrentStep::sums` may have
// A step with fewer multiplications has no use for a second thread.
constexpr int64_t kFewestProductsToShare = 32 << 10;

struct Shape {
  Shape(const Direction& d, const Tensors& o)
      : steps(d.batch_sizes.size()),
        batch(d.batch_sizes[0]),
        rows(o[kInput].size(0)),
        features(o[kHiddenWeight].size(1)),
        width(o[kHiddenWeight].size(0)),
        padded((features + 31) / 32 * 32 + 16),
        first_rows(steps + 1) {
    std::partial_sum(d.batch_sizes.begin(), d.batch_sizes.end(), first_rows.begin() + 1);
  }

  void on_threads(c10::function_ref<void()> loop) const {
    steps > 1 && width * features * batch >= kFewestProductsToShare ? with_team(loop) : loop();
  }

  int64_t steps, batch, rows, features;
  int64_t width;   // of all the gates
  int64_t padded;  // features, in whole panels, and spread over the cache's sets
  std::vector<int64_t> first_rows;
};

float* floats(const at::Tensor& t, int64_t row = 0) {
  return t.defined() ? static_cast<float*>(t.mutable_data_ptr()) + row * t.stride(0) : nullptr;
}

// A saved tensor is only read, and another thread may be reading it too.
float* saved_floats(const at::Tensor& t, int64_t row) {
  return const_cast<float*>(t.const_data_ptr<float>()) + row * t.stride(0);
}

cpu::Rows rows_from(const at::Tensor& t, int64_t row) {
  return {static_cast<const char*>(t.const_data_ptr()) + row * t.stride(0) * t.element_size(),
          dtype_of(t), t.stride(0)};
}

cpu::MutableRows mutable_rows_from(const at::Tensor& t, int64_t row) {
  return {static_cast<char*>(t.mutable_data_ptr()) + row * t.stride(0) * t.element_size(),
          dtype_of(t), t.stride(0)};
}

// [batch, stride], with the values of `state`, if it is defined, and zeros elsewhere.
at::Tensor working_copy(const at::Tensor& state, const Shape& s, int64_t stride,
                        at::ScalarType dtype = at::kFloat) {
  at::Tensor copy = empty_result({s.batch, stride}, dtype);
  std::memset(copy.mutable_data_ptr(), 0, copy.nbytes());
  const at::Tensor from = state.defined() ? as_rows(state) : state;
  for (int64_t i = 0; from.defined() && i < s.batch; ++i) {
    kernels().convert(mutable_rows_from(copy, i).data, dtype_of(copy), rows_from(from, i).data,
                      dtype_of(from), s.features, dtype_of(copy));
  }
  return copy;
}

// A linear layer for `all_rows`, which may come in several parts.
class Projection {
 public:
  Projection(const at::Tensor& weight, ChannelValues bias, at::ScalarType compute, int64_t all_rows)
      : weight_(weight.contiguous()),
        ones_(weight.size(0), 1),
        bias_(std::move(bias)),
        filter_{1, weight.size(1), weight.size(0), 1, dtype_of(compute)} {
    // Reading the weight in place means transposing the result, which for many rows costs more.
    if (all_rows < kRowsAtOnce || compute != at::kFloat) return;
    packed_ = empty_result({kernels().packed_bytes(filter_)}, at::kByte);
    kernels().pack(filter_, {weight_.const_data_ptr(), dtype_of(weight_), false},
                   packed_.mutable_data_ptr(), threads());
  }

  void operator()(const cpu::Rows& input, int64_t rows, float* out) const {
    cpu::Epilogue epilogue;
    epilogue.scale = ones_.data();
    epilogue.shift = bias_.data();
    epilogue.out = {out, cpu::Dtype::f32, filter_.outputs};
    if (packed_.defined()) {
      const cpu::Axis tokens = {rows, rows, 1, 1, 0, 1, input.stride};
      kernels().convolution(
          {input.data, input.dtype, 1, 0, {}, tokens, filter_, packed_.const_data_ptr()}, epilogue,
          threads());
      return;
    }
    cpu::Linear l = {input,
                     {weight_.const_data_ptr(), dtype_of(weight_), filter_.inputs},
                     rows,
                     filter_.inputs,
                     filter_.outputs,
                     filter_.compute};
    if (const auto scaling = integer_scaling(dtype_of(weight_), l.compute, false))
      l.method = kernels().choose_for_linear(l, *scaling);
    kernels().linear(l, epilogue, threads());
  }

 private:
  at::Tensor weight_, packed_;
  ChannelValues ones_, bias_;
  cpu::Filter filter_;
};

}  // namespace

Results forward_pass(const Direction& d, const Tensors& o, History* history) {
  INTEL_EXT_RECORD("recurrence");
  const cpu::Kernels& k = kernels();
  const Shape s(d, o);
  const bool is_lstm = o[kCell].defined(), packs = s.rows >= kFewestRowsToPack;
  const at::ScalarType operand =
      k.native_bf16 && d.compute == at::kBFloat16 ? d.compute : at::kFloat;
  const cpu::RecurrentCell cell = {s.width / s.features, s.features, dtype_of(operand)};

  // A GRU's reset gate multiplies the last third of the state's bias.
  ChannelValues bias(s.width, o[kInputBias], 0);
  const ChannelValues hidden_bias(s.width, o[kHiddenBias], 0);
  for (int64_t j = 0; j < (is_lstm ? s.width : 2 * s.features); ++j) bias[j] += hidden_bias[j];
  const Projection of_input(o[kInputWeight], std::move(bias), d.compute, s.rows);
  const Projection of_state(o[kHiddenWeight], ChannelValues(s.width), at::kFloat, 0);

  const at::Tensor input = as_rows(o[kInput]), weight = as_rows(o[kHiddenWeight]);
  const Results r = {empty_result({s.rows, s.features}, d.result),
                     working_copy(o[kHidden], s, s.features),
                     is_lstm ? working_copy(o[kCell], s, s.features) : at::Tensor()};
  const int64_t chunk = history ? s.steps : std::min(s.steps, kRowsAtOnce / s.batch + 1);
  const at::Tensor gates = empty_result({std::min(s.rows, chunk * s.batch), s.width}, at::kFloat);
  if (history) {
    *history = {gates, empty_result({s.rows, s.features}, at::kFloat),
                empty_result({s.rows, s.features}, at::kFloat)};
  }
  // Threads read all of the last state while they write their part of the next.
  at::Tensor packed, sums, states[2];
  if (packs) {
    packed = empty_result({k.recurrent_floats(cell, false)}, at::kFloat);
    for (at::Tensor& state : states) state = working_copy(o[kHidden], s, s.padded, operand);
  } else {
    sums = empty_result({s.batch, s.width}, at::kFloat);
  }

  cpu::RecurrentStep step = {};
  step.cell = cell;
  step.packed = floats(packed);
  step.sums = floats(sums);
  step.candidate_bias = &hidden_bias[2 * s.features];
  step.hidden = floats(r.hidden);
  step.cell_state = floats(r.cell);
  s.on_threads([&] {
    if (packs) k.pack_recurrent(cell, rows_of(weight), floats(packed), threads());
    for (int64_t done = 0; done < s.steps;) {
      const int64_t count = std::min(chunk, s.steps - done),
                    first = d.reverse ? s.steps - done - count : done;
      const int64_t base = s.first_rows[first];
      of_input(rows_from(input, base), s.first_rows[first + count] - base, floats(gates));
      for (const int64_t end = done + count; done < end; ++done) {
        const int64_t time = d.reverse ? s.steps - 1 - done : done, row = s.first_rows[time];
        step.rows = d.batch_sizes[time];
        step.from_the_end = done % 2;
        step.gates = floats(gates, row - base);
        step.out = mutable_rows_from(r.out, row);
        if (history) step.history = {floats(history->hidden, row), floats(history->second, row)};
        if (packs) {
          step.last = rows_of(states[done % 2]);
          step.next = mutable_rows_from(states[1 - done % 2], 0);
        } else {
          of_state(rows_of(r.hidden), step.rows, floats(sums));
        }
        k.recurrent_step(step, threads());
      }
    }
  });
  return {r.out, r.hidden.to(d.result), is_lstm ? r.cell.to(d.result) : r.cell};
}

Tensors backward_pass(const Direction& d, const Tensors& o, const History& history,
                      const Results& gradients, const std::array<bool, kOperands>& wanted) {
  INTEL_EXT_RECORD("recurrence_gradient");
  const cpu::Kernels& k = kernels();
  const Shape s(d, o);
  const bool is_lstm = o[kCell].defined();
  const cpu::RecurrentCell cell = {s.width / s.features, s.features, cpu::Dtype::f32};
  const at::Tensor weight = as_rows(o[kHiddenWeight].to(at::kFloat));
  const at::Tensor packed = empty_result({k.recurrent_floats(cell, true)}, at::kFloat);
  const at::Tensor of_out = gradients.out.defined() ? as_rows(gradients.out) : at::Tensor();
  const at::Tensor of_hidden = working_copy(gradients.hidden, s, s.padded);
  const at::Tensor of_cell = is_lstm ? working_copy(gradients.cell, s, s.features) : at::Tensor();
  const at::Tensor input_share = empty_result({s.rows, s.width}, at::kFloat);
  const at::Tensor hidden_share =
      is_lstm ? input_share : empty_result({s.rows, s.width}, at::kFloat);

  cpu::RecurrentStepBack step = {};
  step.cell = cell;
  step.packed = floats(packed);
  step.hidden = mutable_rows_from(of_hidden, 0);
  step.cell_state = floats(of_cell);
  s.on_threads([&] {
    k.pack_recurrent_back(cell, rows_of(weight), floats(packed), threads());
    for (int64_t done = 0; done < s.steps; ++done) {
      const int64_t time = d.reverse ? done : s.steps - 1 - done, row = s.first_rows[time];
      step.rows = d.batch_sizes[time];
      step.from_the_end = done % 2;
      step.gates = saved_floats(history.gates, row);
      step.history = {saved_floats(history.hidden, row), saved_floats(history.second, row)};
      if (of_out.defined()) step.out = rows_from(of_out, row);
      step.input_share = floats(input_share, row);
      step.hidden_share = floats(hidden_share, row);
      k.recurrent_step_back(step, threads());
      step.later = step.hidden_share;
      step.later_rows = std::exchange(step.rows, 0);
    }
    if (wanted[kHidden]) k.recurrent_step_back(step, threads());
  });

  Tensors found;
  const auto through = [&](const at::Tensor& share, const at::Tensor& input, Operand weight,
                           bool for_input) {
    if (!wanted[weight] && !for_input) return LayerGradients();
    return linear_gradients({share.to(d.compute),
                             wanted[weight] ? input.to(d.compute) : at::Tensor(),
                             for_input ? o[weight] : at::Tensor(),
                             input.sizes(),
                             o[weight].sizes(),
                             false,
                             {d.compute, {}},
                             true});
  };
  const auto column_sums = [&](const at::Tensor& share) {
    return run_and_sum(gradient_pass(share, s.width, find_activation(kLinear, "none"), {}))[0]
        .tensor();
  };
  const LayerGradients first = through(input_share, o[kInput], kInputWeight, wanted[kInput]);
  found[kInput] = first.input;
  found[kInputWeight] = first.weight;
  found[kHiddenWeight] = through(hidden_share, history.hidden, kHiddenWeight, false).weight;
  if (wanted[kInputBias]) found[kInputBias] = column_sums(input_share);
  if (wanted[kHiddenBias])
    found[kHiddenBias] =
        is_lstm && wanted[kInputBias] ? found[kInputBias].clone() : column_sums(hidden_share);
  if (wanted[kHidden]) found[kHidden] = of_hidden.narrow(1, 0, s.features).contiguous();
  if (wanted[kCell]) found[kCell] = of_cell;
  return found;
}

}  // namespace intel_ext::ops::recurrent
