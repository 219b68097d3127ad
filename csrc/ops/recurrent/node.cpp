// The autograd node of one direction of a recurrent layer, and its twin.

#include "ops/autograd/node.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>

#include "ops/recurrent/passes.h"

namespace intel_ext::ops::recurrent {
namespace {

struct RecurrenceState : NodeState {
  Direction direction;
};

// In floats. Its results lie end to end.
at::Tensor twin(const Direction& d, variable_list o) {
  for (at::Tensor& t : o) t = t.defined() ? t.to(at::kFloat) : t;
  const auto shares = at::linear(o[kInput], o[kInputWeight], o[kInputBias]).split(d.batch_sizes);
  variable_list results(shares.size());
  at::Tensor &hidden = o[kHidden], &cell = o[kCell];
  for (size_t done = 0; done < shares.size(); ++done) {
    const size_t time = d.reverse ? shares.size() - 1 - done : done;
    const int64_t rows = d.batch_sizes[time], count = cell.defined() ? 4 : 3;
    const at::Tensor last = hidden.slice(0, 0, rows);
    const auto x = shares[time].chunk(count, 1);
    const auto h = at::linear(last, o[kHiddenWeight], o[kHiddenBias]).chunk(count, 1);
    const auto gate = [&](int i) { return x[i].add(h[i]).sigmoid(); };
    if (cell.defined()) {
      const at::Tensor next =
          gate(1).mul(cell.slice(0, 0, rows)).addcmul(gate(0), x[2].add(h[2]).tanh());
      results[time] = gate(3).mul(next.tanh());
      cell = at::cat({next, cell.slice(0, rows)});
    } else {
      const at::Tensor candidate = x[2].addcmul(gate(0), h[2]).tanh();
      results[time] = candidate.addcmul(last.sub(candidate), gate(1));
    }
    hidden = at::cat({results[time], hidden.slice(0, rows)});
  }
  results.push_back(hidden);
  if (cell.defined()) results.push_back(cell);
  return at::cat(results).to(d.result);
}

}  // namespace

struct Recurrence : torch::autograd::Function<Recurrence> {
  static variable_list forward(AutogradContext* context, const at::Tensor& input,
                               const at::Tensor& input_weight, const at::Tensor& hidden_weight,
                               const OptionalTensor& input_bias, const OptionalTensor& hidden_bias,
                               const at::Tensor& hidden, const OptionalTensor& cell,
                               const Direction* direction) {
    const NodeScope scope;
    const at::AutoDispatchBelowADInplaceOrView below;
    keep_gradients_undefined(context);
    const at::Tensor none;
    const Tensors o = {input,
                       input_weight,
                       hidden_weight,
                       input_bias.value_or(none),
                       hidden_bias.value_or(none),
                       hidden,
                       cell.value_or(none)};
    NodeState::make<RecurrenceState>(
        context, {true, true, true, given(input_bias), given(hidden_bias), true, given(cell)})
        .direction = *direction;
    History history;
    const Results r = forward_pass(*direction, o, &history);
    variable_list saved(o.begin(), o.end());
    saved.insert(saved.end(), {history.gates, history.hidden, history.second});
    context->save_for_backward(std::move(saved));
    return cell ? variable_list{r.out, r.hidden, r.cell} : variable_list{r.out, r.hidden};
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    variable_list results(kOperands + 1);
    const auto first = std::ranges::find_if(gradients, &at::Tensor::defined);
    if (first == gradients.end()) return results;
    const NodeScope scope;
    const RecurrenceState& s = NodeState::of<RecurrenceState>(context);
    const variable_list saved = context->get_saved_variables();
    if (!std::ranges::all_of(
            gradients, [](const at::Tensor& g) { return !g.defined() || is_first_order(g); })) {
      for (size_t i = 0; i < gradients.size(); ++i) {
        if (!gradients[i].defined())
          gradients[i] =
              first->new_zeros({saved[i ? kHidden : kInput].size(0), saved[kHidden].size(1)});
      }
      differentiate_again(context, s, {saved.begin(), saved.begin() + kOperands},
                          at::cat(gradients), results,
                          [&](const variable_list& o) { return twin(s.direction, o); });
      return results;
    }
    const at::AutoDispatchBelowADInplaceOrView below;
    Tensors operands;
    std::array<bool, kOperands> wanted;
    for (int i = 0; i < kOperands; ++i) operands[i] = saved[i], wanted[i] = s.wants(context, i);
    gradients.resize(3);
    const auto kept = [&](int i) { return as_saved(saved[kOperands + i], at::kFloat); };
    std::ranges::move(backward_pass(s.direction, operands, {kept(0), kept(1), kept(2)},
                                    {gradients[0], gradients[1], gradients[2]}, wanted),
                      results.begin());
    return results;
  }
};

Results run(const Direction& direction, const Tensors& o) {
  if (!needs_gradient(at::TensorList(o))) {
    const at::AutoDispatchBelowADInplaceOrView below;
    return forward_pass(direction, o, nullptr);
  }
  // Stock lets these be written to: it saves no bias, no input of a frozen weight, and under
  // autocast only rounded copies.
  const auto copy = [](const at::Tensor& t) {
    return t.defined() ? OptionalTensor(t.clone()) : std::nullopt;
  };
  variable_list r =
      Recurrence::apply(o[kInput].to(direction.compute, false, !o[kInputWeight].requires_grad()),
                        o[kInputWeight], o[kHiddenWeight], copy(o[kInputBias]),
                        copy(o[kHiddenBias]), o[kHidden].clone(), copy(o[kCell]), &direction);
  r.resize(3);
  return {r[0], r[1], r[2]};
}

}  // namespace intel_ext::ops::recurrent
