// The kernel under scaled_dot_product_attention, and the fast path of nn.MultiheadAttention.

#include "overrides/attention.h"

#include <ATen/ExpandUtils.h>
#include <ATen/InferSize.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/zeros_like.h>
#include <c10/util/strides.h>

#include <cmath>

#include "cpu/table.h"
#include "ops/route.h"

namespace intel_ext::overrides {
namespace {

// What to add to the scores, for each of the module's kinds of mask; or nothing, for any other.
OptionalTensor additive_mask(const at::Tensor& mask, std::optional<int64_t> type,
                             const at::Tensor& input, int64_t heads) {
  const int64_t batch = input.size(0), tokens = input.size(1);
  const bool per_key = type == 1 && mask.sizes() == at::IntArrayRef{batch, tokens};
  if (!per_key && !(type == 0 && mask.sizes() == at::IntArrayRef{tokens, tokens}) &&
      !(type == 2 && mask.sizes() == at::IntArrayRef{batch, heads, tokens, tokens})) {
    return {};
  }
  const at::Tensor hidden = (per_key ? mask.unsqueeze(1).unsqueeze(1) : mask).to(at::kBool);
  // Here stock gives NaN to a query that may see no key.
  if (hidden.all(-1).any().item<bool>()) return {};
  return at::zeros_like(hidden, input.scalar_type()).masked_fill_(hidden, -INFINITY);
}

// Where it `is_written_out` in separate ops, stock's result is contiguous, and is NaN for a query
// that may see no key.
std::optional<Pair> attend(Emitter& emit, const at::Tensor& query, const at::Tensor& key,
                           const at::Tensor& value, double dropout, bool causal,
                           OptionalTensor mask, std::optional<double> scale, bool is_written_out) {
  auto described = describe_attention(emit, query, key, value, mask, causal, scale);
  if (!described || dropout != 0) return {};
  cpu::Attention& a = *described;
  // The strides of empty_like(query), as in stock.
  const auto strides = is_written_out
                           ? at::IntArrayRef(c10::contiguous_strides(query.sizes())).vec()
                       : query.is_non_overlapping_and_dense()
                           ? query.strides().vec()
                           : at::infer_dense_strides(query.sizes(), query.strides());
  if (strides[3] != 1) return {};

  INTEL_EXT_RECORD("attention");
  a.method = attention_method(emit, a);
  at::Tensor out = emit.result(query.sizes(), strides, query.scalar_type());
  at::Tensor log_sums =
      emit.result({a.batch, a.heads, a.queries}, {a.queries * a.heads, 1, a.heads}, at::kFloat);
  a.out = heads_of(out);
  a.log_sums = log_sums.mutable_data_ptr<float>();
  // How far an infinity spreads depends on which blocks are skipped, so that is left to stock.
  const bool stands = emit.launch([a, is_written_out] {
    const float *sums = a.log_sums, *end = sums + a.batch * a.queries * a.heads;
    // The kernel gives such a query zeros, and a logarithm of zero.
    return ops::kernels().attention(a, threads()) &&
           !(is_written_out && std::find(sums, end, 0.f) != end);
  });
  if (!stands) return {};
  return Pair(std::move(out), std::move(log_sums));
}

}  // namespace

cpu::Method attention_method(const Emitter& emit, const cpu::Attention& a) {
  using enum cpu::Dtype;
  // Operands that come exact leave no room for the error of integers, even in bf16.
  if (!emit.is_among_rounded || a.query.dtype == f16) return cpu::Method::direct;
  const auto scaling = ops::integer_scaling(bf16, bf16, false);
  const cpu::Method method =
      scaling ? ops::kernels().choose_for_attention(a, *scaling) : cpu::Method::direct;
  if (method == cpu::Method::int16) {
    INTEL_EXT_RECORD("int16_attention");
  }
  return method;
}

std::optional<cpu::Attention> describe_attention(Emitter& emit, const at::Tensor& query,
                                                 const at::Tensor& key, const at::Tensor& value,
                                                 OptionalTensor& mask, bool causal,
                                                 std::optional<double> scale) {
  const at::ScalarType dtype = query.scalar_type();
  for (const at::Tensor* t : {&query, &key, &value}) {
    if (!is_readable(*t, dtype) || t->dim() != 4 || t->stride(3) != 1) return {};
  }
  const int64_t batch = query.size(0), heads = query.size(1), queries = query.size(2);
  const int64_t features = query.size(3), keys = key.size(2);
  if (key.sizes() != value.sizes() || key.size(0) != batch || key.size(3) != features ||
      heads % key.size(1) != 0 ||
      (queries >= ops::kernels().lanes && !ops::takes_products(dtype))) {
    return {};
  }
  // Stock scales the hidden scores' minus infinity too, and gets NaN.
  if (causal && scale && *scale <= 0) return {};
  if (given(mask)) {
    const at::DimVector scores = {batch, heads, queries, keys};
    if (!(is_readable(*mask, dtype) || is_readable(*mask, at::kFloat)) ||
        (mask->dim() != 2 && mask->dim() != 4) || mask->size(-1) != keys ||
        !at::is_expandable_to(mask->sizes(), scores)) {
      return {};
    }
    mask = (mask->stride(-1) == 1 ? *mask : emit.view_or_copy(mask->contiguous(), *mask))
               .expand(scores);
  }
  return cpu::Attention{heads_of(query),
                        heads_of(key),
                        heads_of(value),
                        given(mask) ? heads_of(*mask) : cpu::Heads{},
                        batch,
                        heads,
                        key.size(1),
                        queries,
                        keys,
                        features,
                        static_cast<float>(scale.value_or(1 / std::sqrt(features))),
                        causal,
                        {},
                        nullptr};
}

std::optional<Pair> attention(Emitter& emit, const at::Tensor& query, const at::Tensor& key,
                              const at::Tensor& value, double dropout, bool causal,
                              const OptionalTensor& mask, std::optional<double> scale) {
  return attend(emit, query, key, value, dropout, causal, mask, scale, false);
}

std::optional<Pair> multi_head_attention(const at::Tensor& query, const at::Tensor& key,
                                         const at::Tensor& value, int64_t width, int64_t heads,
                                         const at::Tensor& in_weight, const at::Tensor& in_bias,
                                         const at::Tensor& out_weight, const at::Tensor& out_bias,
                                         const OptionalTensor& mask, bool need_weights, bool,
                                         std::optional<int64_t> mask_type) {
  const auto has = [&](const at::Tensor& t, at::IntArrayRef sizes) {
    return is_readable(t, query.scalar_type()) && t.sizes() == sizes;
  };
  if (need_weights || !query.is_same(key) || !query.is_same(value) || query.dim() != 3) return {};
  const int64_t batch = query.size(0), tokens = query.size(1);
  if (!has(query, {batch, tokens, width}) || heads <= 0 || width % heads != 0 ||
      !has(in_weight, {3 * width, width}) || !has(in_bias, {3 * width}) ||
      !has(out_weight, {width, width}) || !has(out_bias, {width}) ||
      tokens < ops::kernels().lanes || !ops::takes_products(query.scalar_type())) {
    return {};
  }
  OptionalTensor addend;
  if (given(mask) && !(addend = additive_mask(*mask, mask_type, query, heads))) return {};

  const at::Tensor all = at::linear(query.contiguous(), in_weight, in_bias)
                             .view({batch, tokens, 3, heads, width / heads})
                             .permute({2, 0, 3, 1, 4});
  const auto attended = attention(Emitter::at_once(), all[0], all[1], all[2], 0, false, addend, {});
  if (!attended) return {};
  const at::Tensor joined = std::get<0>(*attended).transpose(1, 2).reshape({batch, tokens, width});
  return Pair(at::linear(joined, out_weight, out_bias), at::Tensor());
}

at::Tensor stored_part(at::Tensor mask) {
  for (int64_t axis = 0; axis + 1 < mask.dim(); ++axis) {
    if (mask.stride(axis) == 0) mask = mask.narrow(axis, 0, 1);
  }
  return mask;
}

OptionalTensor mask_as_addend(Emitter& emit, const at::Tensor& mask, bool hidden) {
  if (mask.scalar_type() != at::kBool || mask.numel() == 0) return mask;
  const at::Tensor stored = emit.view_or_copy(stored_part(mask).contiguous(), mask);
  INTEL_EXT_RECORD("additive_mask");
  const at::Tensor out = emit.result(stored.sizes(), at::kFloat);
  emit.launch([from = static_cast<const uint8_t*>(stored.const_data_ptr()),
               to = out.mutable_data_ptr<float>(), count = out.numel(), hidden] {
    std::transform(from, from + count, to,
                   [&](uint8_t bit) { return (bit != 0) == hidden ? -INFINITY : 0.f; });
  });
  return out.expand(mask.sizes());
}

namespace {

// For the operands that stock gives to its flash kernel, whose result has the query's layout.
OptionalTensor scaled_dot_product_attention(Emitter& emit, const at::Tensor& query,
                                            const at::Tensor& key, const at::Tensor& value,
                                            OptionalTensor mask, double dropout, bool causal,
                                            std::optional<double> scale, bool shares_heads) {
  if (!at::globalContext().userEnabledFlashSDP() || !is_left_by_autocast(query) ||
      query.dim() != 4 || key.dim() != 4 || (query.size(1) != key.size(1) && !shares_heads)) {
    return {};
  }
  if (given(mask)) {
    if (causal || mask->requires_grad() ||
        (mask->is_floating_point() && !is_left_by_autocast(*mask)))
      return {};
    mask = mask_as_addend(emit, *mask, false);
  }
  auto results = attention(emit, query, key, value, dropout, causal, mask, scale);
  return results ? OptionalTensor(std::get<0>(*std::move(results))) : std::nullopt;
}

// softmax(query @ keys * factor + addend, axis, wide).to(narrow) @ value. The scores may instead be
// divided by the factor, and be filled with minus infinity where they are `hidden`. A `window_mask`
// is added to their view as `split`, which is then viewed as `merged`.
OptionalTensor written_attention(Emitter& emit, const at::Tensor& query, const at::Tensor& keys,
                                 const at::Tensor& value, const at::Scalar& factor, bool divides,
                                 OptionalTensor addend, const OptionalTensor& hidden, int64_t axis,
                                 std::optional<at::ScalarType> wide,
                                 std::optional<at::ScalarType> narrow,
                                 std::optional<std::vector<int64_t>> split,
                                 const OptionalTensor& window_mask,
                                 std::optional<std::vector<int64_t>> merged) {
  const at::ScalarType dtype = query.scalar_type();
  const int64_t rank = query.dim();
  if ((rank != 3 && rank != 4) || keys.dim() != rank || value.dim() != rank ||
      query.size(-3) != keys.size(-3) || (axis != -1 && axis != rank - 1) || factor.isComplex() ||
      !is_left_by_autocast(query) || (wide && wide != dtype && wide != at::kFloat) ||
      narrow.value_or(wide.value_or(dtype)) != dtype ||
      (given(addend) && addend->scalar_type() != dtype) ||
      (given(hidden) && hidden->scalar_type() != at::kBool)) {
    return {};
  }
  const double scale = divides ? 1 / factor.toDouble() : factor.toDouble();
  // Such a factor may be what keeps a query's products finite.
  if (std::abs(scale) < 0x1p-20) return {};
  if (given(hidden)) addend = mask_as_addend(emit, *hidden, true);
  if (given(addend) && addend->dim() > rank) return {};
  if (given(window_mask)) {
    at::DimVector scores(query.sizes());
    scores.back() = keys.size(-1);
    const int64_t count = c10::multiply_integers(scores);
    if (!given(addend) || dtype != at::kFloat || window_mask->scalar_type() != dtype ||
        count == 0 || !at::is_expandable_to(addend->sizes(), scores) ||
        at::infer_size_dv(*merged, count) != scores ||
        !at::is_expandable_to(window_mask->sizes(), at::infer_size_dv(*split, count)))
      return {};
    emit.once();
    addend = addend->contiguous().expand(scores).reshape(*split).add(*window_mask).reshape(scores);
  }
  const auto of_heads = [](at::Tensor t) {
    while (t.dim() < 4) t = t.unsqueeze(0);
    return t;
  };
  const auto results =
      attend(emit, of_heads(query), of_heads(keys.transpose(-1, -2)), of_heads(value), 0, false,
             given(addend) ? of_heads(*addend) : addend, scale, true);
  if (!results) return {};
  return rank == 4 ? std::get<0>(*results) : std::get<0>(*results).squeeze(0);
}

const ops::Row kAttentionRows[] = {
    {"program::attention", written_attention},
    {"aten::scaled_dot_product_attention", scaled_dot_product_attention},
    {"program::additive_mask", mask_as_addend}};

}  // namespace
}  // namespace intel_ext::overrides
