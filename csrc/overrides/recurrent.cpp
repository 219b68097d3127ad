// nn.LSTM and nn.GRU without projections, and their cells.

#include <ATen/Context.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/stack.h>

#include <numeric>

#include "ops/as_written.h"
#include "ops/recurrent/passes.h"
#include "ops/route.h"
#include "overrides/kernels.h"
#include "overrides/overrides.h"

namespace intel_ext::overrides {
namespace {

namespace recurrent = ops::recurrent;
using recurrent::Results;

struct Stacking {
  at::TensorList parameters;
  bool has_biases;
  int64_t layers;
  double dropout;
  bool train, bidirectional;
};

bool has_shape(const at::Tensor& t, at::IntArrayRef sizes, at::ScalarType dtype) {
  // Autocast reconciles dtypes that stock would refuse.
  return ops::is_plain(t) && t.sizes() == sizes &&
         (t.scalar_type() == dtype || at::autocast::is_autocast_enabled(at::kCPU));
}

// `input` is plain, with a row for each of the batch at each step. `states` are the hidden one, and
// then an LSTM's cell.
bool fits(const at::Tensor& input, int64_t batch, at::TensorList states, const Stacking& s) {
  const int64_t directions = 1 + s.bidirectional, each = s.has_biases ? 4 : 2;
  if (s.layers < 1 || s.layers > std::ssize(s.parameters) ||
      std::ssize(s.parameters) != s.layers * directions * each ||
      !(s.dropout >= 0 && s.dropout <= 1) || !ops::is_plain(states[0]) || states[0].dim() != 3)
    return false;
  const int64_t features = states[0].size(2), width = (2 + states.size()) * features;
  const at::ScalarType dtype = input.scalar_type();
  bool fit = std::ranges::all_of(states, [&](const at::Tensor& t) {
    return has_shape(t, {s.layers * directions, batch, features}, dtype);
  });
  for (int64_t i = 0; i < std::ssize(s.parameters); ++i) {
    const int64_t inputs = i % each                ? features
                           : i < directions * each ? input.size(-1)
                                                   : directions * features;
    fit &= i % each < 2 ? has_shape(s.parameters[i], {width, inputs}, dtype)
                        : has_shape(s.parameters[i], width, dtype);
  }
  return fit;
}

// `is_onednns` if stock would run it on oneDNN, whose results autocast narrows. Elsewhere they have
// the state's dtype.
std::optional<Results> run_layers(const at::Tensor& input, std::vector<int64_t> batch_sizes,
                                  at::TensorList states, const Stacking& s,
                                  bool is_onednns = false) {
  if (!fits(input, batch_sizes[0], states, s)) return {};
  recurrent::Direction direction = {std::move(batch_sizes), false, input.scalar_type(),
                                    input.scalar_type()};
  if (at::autocast::is_autocast_enabled(at::kCPU)) {
    direction.compute = direction.result = at::autocast::get_autocast_dtype(at::kCPU);
    if (!is_onednns)
      direction.result = c10::promoteTypes(direction.compute, states.back().scalar_type());
  } else if (!ops::autocast_is_turned_off(at::kCPU)) {
    direction.compute = live_dtype().value_or(direction.compute);
  }
  if (!ops::has_kernels(direction.compute) || !ops::takes_products(direction.compute)) return {};

  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const bool is_lstm = states.size() == 2;
  std::vector<at::Tensor> hiddens, cells;
  const at::Tensor* parameter = s.parameters.data();
  at::Tensor rows = input.flatten(0, -2);
  for (int64_t layer = 0; layer < s.layers; ++layer) {
    if (layer > 0 && s.train && s.dropout != 0) rows = at::dropout(rows, s.dropout, true);
    std::vector<at::Tensor> outs;
    for (int way = 0; way <= s.bidirectional; ++way) {
      recurrent::Tensors o = {rows};
      for (int i = 0; i < (s.has_biases ? 4 : 2); ++i)
        o[recurrent::kInputWeight + i] = *parameter++;
      for (size_t i = 0; i < states.size(); ++i)
        o[recurrent::kHidden + i] = states[i].select(0, hiddens.size());
      direction.reverse = way;
      const Results r = recurrent::run(direction, o);
      outs.push_back(r.out), hiddens.push_back(r.hidden), cells.push_back(r.cell);
    }
    rows = s.bidirectional ? at::cat(outs, 1) : outs[0];
  }
  return Results{rows, at::stack(hiddens), is_lstm ? at::stack(cells) : at::Tensor()};
}

std::optional<Results> run_padded(const at::Tensor& input, at::TensorList states, const Stacking& s,
                                  bool batch_first) {
  if (!ops::is_plain(input) || input.dim() != 3) return {};
  const at::Tensor steps = batch_first ? input.transpose(0, 1) : input;
  const bool is_onednns = states.size() == 2 && input.scalar_type() != at::kHalf &&
                          at::hasMKLDNN() && at::globalContext().userEnabledMkldnn();
  auto r = run_layers(steps, std::vector(steps.size(0), steps.size(1)), states, s, is_onednns);
  if (!r) return {};
  // Not a view, so that the caller may detach it in place.
  r->out = at::_unsafe_view(r->out, {steps.size(0), steps.size(1), r->out.size(1)});
  if (batch_first) r->out = r->out.transpose(0, 1);
  return r;
}

std::optional<Results> run_packed(const at::Tensor& input, const at::Tensor& batch_sizes,
                                  at::TensorList states, const Stacking& s) {
  if (!ops::is_plain(input) || input.dim() != 2 || !ops::is_plain_index(batch_sizes) ||
      batch_sizes.dim() != 1)
    return {};
  const std::span sizes(batch_sizes.const_data_ptr<int64_t>(), batch_sizes.numel());
  if (!std::ranges::is_sorted(sizes, std::greater()) || sizes.back() < 1 ||
      sizes.front() > input.size(0) || std::reduce(sizes.begin(), sizes.end()) != input.size(0))
    return {};
  return run_layers(input, {sizes.begin(), sizes.end()}, states, s);
}

std::optional<Results> run_cell(const at::Tensor& input, std::vector<at::Tensor> states,
                                std::vector<at::Tensor> weights, const OptionalTensor& input_bias,
                                const OptionalTensor& hidden_bias) {
  if (!ops::is_plain(input) || input.dim() != 2 || given(input_bias) != given(hidden_bias) ||
      !std::ranges::all_of(states, ops::is_plain))
    return {};
  if (given(input_bias)) weights.insert(weights.end(), {*input_bias, *hidden_bias});
  for (at::Tensor& state : states) state = state.unsqueeze(0);
  auto r =
      run_layers(input, {input.size(0)}, states, {weights, given(input_bias), 1, 0, false, false});
  if (r && r->cell.defined()) r->cell = at::_unsafe_view(r->cell, r->out.sizes());
  return r;
}

std::optional<Triple> of_lstm(const std::optional<Results>& r) {
  return r ? std::optional(Triple(r->out, r->hidden, r->cell)) : std::nullopt;
}

std::optional<Pair> of_gru(const std::optional<Results>& r) {
  return r ? std::optional(Pair(r->out, r->hidden)) : std::nullopt;
}

}  // namespace

std::optional<Triple> lstm(const at::Tensor& input, at::TensorList states,
                           at::TensorList parameters, bool has_biases, int64_t layers,
                           double dropout, bool train, bool bidirectional, bool batch_first) {
  if (states.size() != 2) return {};
  return of_lstm(run_padded(
      input, states, {parameters, has_biases, layers, dropout, train, bidirectional}, batch_first));
}

std::optional<Triple> packed_lstm(const at::Tensor& input, const at::Tensor& batch_sizes,
                                  at::TensorList states, at::TensorList parameters, bool has_biases,
                                  int64_t layers, double dropout, bool train, bool bidirectional) {
  if (states.size() != 2) return {};
  return of_lstm(run_packed(input, batch_sizes, states,
                            {parameters, has_biases, layers, dropout, train, bidirectional}));
}

std::optional<Pair> lstm_cell(const at::Tensor& input, at::TensorList states,
                              const at::Tensor& input_weight, const at::Tensor& hidden_weight,
                              const OptionalTensor& input_bias, const OptionalTensor& hidden_bias) {
  if (states.size() != 2) return {};
  const auto r =
      run_cell(input, states.vec(), {input_weight, hidden_weight}, input_bias, hidden_bias);
  return r ? std::optional(Pair(r->out, r->cell)) : std::nullopt;
}

std::optional<Pair> gru(const at::Tensor& input, const at::Tensor& hidden,
                        at::TensorList parameters, bool has_biases, int64_t layers, double dropout,
                        bool train, bool bidirectional, bool batch_first) {
  return of_gru(run_padded(
      input, hidden, {parameters, has_biases, layers, dropout, train, bidirectional}, batch_first));
}

std::optional<Pair> packed_gru(const at::Tensor& input, const at::Tensor& batch_sizes,
                               const at::Tensor& hidden, at::TensorList parameters, bool has_biases,
                               int64_t layers, double dropout, bool train, bool bidirectional) {
  return of_gru(run_packed(input, batch_sizes, hidden,
                           {parameters, has_biases, layers, dropout, train, bidirectional}));
}

OptionalTensor gru_cell(const at::Tensor& input, const at::Tensor& hidden,
                        const at::Tensor& input_weight, const at::Tensor& hidden_weight,
                        const OptionalTensor& input_bias, const OptionalTensor& hidden_bias) {
  const auto r = run_cell(input, {hidden}, {input_weight, hidden_weight}, input_bias, hidden_bias);
  return r ? OptionalTensor(r->out) : std::nullopt;
}

}  // namespace intel_ext::overrides
