// Attention's backward pass, and attention with dropout, for which stock keeps three matrices of
// scores. We keep a bit for each.

#include <ATen/Context.h>
#include <ATen/ops/_safe_softmax.h>

#include "cpu/table.h"
#include "ops/autograd/node.h"
#include "ops/route.h"
#include "overrides/attention.h"
#include "overrides/masks.h"

namespace intel_ext::overrides {
namespace {

using namespace ops;

// Of the query, the keys and the values, unless one is not finite. Stock's flash kernel puts each
// token's heads side by side.
std::optional<Triple> pass_back(const cpu::Attention& a, const at::Tensor& gradient) {
  const bool as_flash = !a.kept;
  const auto empty_heads = [&](at::IntArrayRef sizes, at::ScalarType dtype) {
    if (!as_flash) return empty_result(sizes, dtype);
    return empty_result({sizes[0], sizes[2], sizes[1], sizes[3]}, dtype).transpose(1, 2);
  };
  INTEL_EXT_RECORD("attention_gradient");
  const at::Tensor of_out = gradient.stride(3) == 1 ? gradient : gradient.contiguous();
  const at::ScalarType dtype = scalar_type_of(a.query.dtype);
  const int64_t sharers = a.heads / a.key_heads;
  const at::Tensor of_query = empty_heads({a.batch, a.heads, a.queries, a.features}, dtype);
  const auto for_keys = [&] {
    return empty_heads({a.batch, a.heads, a.keys, a.features}, sharers > 1 ? at::kFloat : dtype);
  };
  const at::Tensor of_key = for_keys(), of_value = for_keys();
  if (!kernels().attention_gradient(
          {a, heads_of(of_out), heads_of(of_query), heads_of(of_key), heads_of(of_value)},
          threads()))
    return {};
  const auto shared = [&](const at::Tensor& t) {
    if (sharers == 1) return t;
    if (!as_flash) return t.unflatten(1, {a.key_heads, sharers}).sum(2).to(dtype);
    return t.transpose(1, 2).unflatten(2, {a.key_heads, sharers}).sum(3).to(dtype).transpose(1, 2);
  };
  return Triple(of_query, shared(of_key), shared(of_value));
}

struct DroppingState : NodeState {
  bool causal;
  float scale, kept_factor;
};

enum Saved { kQuery, kKey, kValue, kAddend, kKept, kOut, kLogs };

at::Tensor twin(const DroppingState& s, const variable_list& t) {
  const auto wide = [&](Saved which) {
    return t[which].repeat_interleave(t[kQuery].size(1) / t[which].size(1), 1);
  };
  at::Tensor scores = wide(kQuery).mul(s.scale).matmul(wide(kKey).mT());
  if (t[kAddend].defined()) scores = scores.add(t[kAddend]);
  if (s.causal) scores = scores.add(scores.new_full(scores.sizes().slice(2), -INFINITY).triu(1));
  const at::Tensor factors = empty_result(scores.sizes(), at::kFloat);
  apply_mask(factors, {}, as_saved(t[kKept], at::kByte), s.kept_factor);
  return at::_safe_softmax(scores, -1).mul(factors).matmul(wide(kValue));
}

// `t[kAddend]` may be replaced.
std::optional<cpu::Attention> describe(const DroppingState& s, variable_list& t) {
  OptionalTensor mask = t[kAddend];
  auto a = describe_attention(Emitter::at_once(), t[kQuery], t[kKey], t[kValue], mask, s.causal,
                              s.scale);
  if (!a) return {};
  t[kAddend] = *mask;
  a->out = heads_of(t[kOut]);
  a->log_sums = const_cast<float*>(t[kLogs].const_data_ptr<float>());
  a->peaks = a->log_sums + t[kLogs].numel() / 2;
  a->kept = t[kKept].const_data_ptr<uint8_t>();
  a->kept_factor = s.kept_factor;
  return a;
}

}  // namespace

struct DroppingAttention : torch::autograd::Function<DroppingAttention> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& query,
                            const at::Tensor& key, const at::Tensor& value,
                            const OptionalTensor& addend, const cpu::Attention* shape,
                            double kept) {
    const NodeScope scope;
    keep_gradients_undefined(context);
    DroppingState& s = NodeState::make<DroppingState>(context, {true, true, true});
    s.causal = shape->causal, s.scale = shape->scale, s.kept_factor = 1 / static_cast<float>(kept);
    const int64_t rows = shape->batch * shape->heads * shape->queries;
    variable_list t = {query,
                       key,
                       value,
                       addend.value_or(at::Tensor()),
                       draw_mask(rows * shape->keys, kept),
                       empty_result(query.sizes(), query.scalar_type()),
                       empty_result({2, rows}, at::kFloat)};
    if (!kernels().attention(describe(s, t).value(), threads())) {
      t[kOut] = twin(s, t);
      t[kLogs].fill_(NAN);  // so that the backward pass gives up too
    }
    // The caller may write to its result, as stock allows here.
    context->save_for_backward(t);
    return t[kOut].clone();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const DroppingState& s = NodeState::of<DroppingState>(context);
    variable_list results(6);
    if (!gradients[0].defined()) return results;
    const NodeScope scope;
    variable_list t = context->get_saved_variables();
    t[kKept] = as_saved(t[kKept], at::kByte);
    t[kOut] = as_saved(t[kOut], t[kQuery].scalar_type());
    t[kLogs] = as_saved(t[kLogs], at::kFloat);
    const auto a = is_first_order(gradients[0]) ? describe(s, t) : std::nullopt;
    if (const auto found = a ? pass_back(*a, gradients[0]) : std::nullopt) {
      std::tie(results[kQuery], results[kKey], results[kValue]) = *found;
      return results;
    }
    differentiate_again(context, s, {t[kQuery], t[kKey], t[kValue]}, gradients[0], results,
                        [&](const variable_list& points) {
                          std::ranges::copy(points, t.begin());
                          return twin(s, t);
                        });
    return results;
  }
};

OptionalTensor attention_with_dropout(const at::Tensor& query, const at::Tensor& key,
                                      const at::Tensor& value, const OptionalTensor& given_mask,
                                      double dropout, bool causal, std::optional<double> scale,
                                      bool shares_heads) {
  if (!(dropout > 0 && dropout < 1) || !is_plain(query) || !is_plain(key) || !is_plain(value) ||
      !at::globalContext().userEnabledMathSDP() || !is_left_by_autocast(query) || !draws_as_stock())
    return {};
  OptionalTensor mask;
  if (given(given_mask)) {
    if (causal || given_mask->requires_grad() || !is_plain_mask(*given_mask)) return {};
    mask = mask_as_addend(Emitter::at_once(), *given_mask, false);
    if (mask->is_same(*given_mask)) mask = stored_part(*mask).clone().expand(mask->sizes());
  }
  const auto a = describe_attention(Emitter::at_once(), query, key, value, mask, causal, scale);
  if (!a || (a->heads != a->key_heads && !shares_heads) || !takes_products(query.scalar_type()))
    return {};
  // The kernel would not read the last keys, and stock spreads their NaN.
  for (const at::Tensor* t : {&key, &value}) {
    if (causal && a->keys > a->queries &&
        !t->detach().slice(2, a->queries).isfinite().all().item<bool>())
      return {};
  }
  INTEL_EXT_RECORD("attention");
  // Stock works on float32 copies, and so lets what it is given be written to.
  const auto wide = [](const at::Tensor& t, bool copy) {
    return t.to(at::kFloat, false, copy, at::MemoryFormat::Contiguous).contiguous();
  };
  return DroppingAttention::apply(wide(query, true), wide(key, true),
                                  wide(value, a->heads != a->key_heads), present(mask), &*a,
                                  1 - dropout)
      .to(query.scalar_type());
}

std::optional<Triple> attention_gradients(const at::Tensor& gradient, const at::Tensor& query,
                                          const at::Tensor& key, const at::Tensor& value,
                                          const at::Tensor& out, const at::Tensor& log_sums,
                                          double dropout, bool causal, OptionalTensor mask,
                                          std::optional<double> scale) {
  auto a = describe_attention(Emitter::at_once(), query, key, value, mask, causal, scale);
  const auto is_like_query = [&](const at::Tensor& t) {
    return is_readable(t, query.scalar_type()) && t.sizes() == query.sizes();
  };
  if (!a || dropout != 0 || !is_like_query(gradient) || !is_like_query(out) || out.stride(3) != 1 ||
      !is_readable(log_sums, at::kFloat) || log_sums.sizes() != query.sizes().slice(0, 3)) {
    return {};
  }
  const at::Tensor logs = log_sums.transpose(1, 2).contiguous();
  a->out = heads_of(out);
  a->log_sums = const_cast<float*>(logs.const_data_ptr<float>());
  return pass_back(*a, gradient);
}

}  // namespace intel_ext::overrides
