// The kernel under scaled_dot_product_attention, and the fast path of nn.MultiheadAttention.

#include <ATen/ExpandUtils.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "cpu/table.h"
#include "ops/checks.h"
#include "ops/route.h"
#include "overrides/kernels.h"

namespace intel_ext::overrides {
namespace {

cpu::Heads heads_of(const at::Tensor& t) {
  return {t.const_data_ptr(), ops::dtype_of(t), t.stride(0), t.stride(1), t.stride(2)};
}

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

}  // namespace

std::optional<Pair> attention(const at::Tensor& query, const at::Tensor& key,
                              const at::Tensor& value, double dropout, bool causal,
                              const OptionalTensor& mask, std::optional<double> scale) {
  const at::ScalarType dtype = query.scalar_type();
  for (const at::Tensor* t : {&query, &key, &value}) {
    if (!is_readable(*t, dtype) || t->dim() != 4 || t->stride(3) != 1) return {};
  }
  const int64_t batch = query.size(0), heads = query.size(1), queries = query.size(2);
  const int64_t features = query.size(3), keys = key.size(2);
  if (dropout != 0 || key.sizes() != value.sizes() || key.size(0) != batch ||
      key.size(3) != features || heads % key.size(1) != 0 ||
      (queries >= ops::kernels().lanes && !ops::takes_products(dtype))) {
    return {};
  }
  // Stock scales the hidden scores' minus infinity too, and gets NaN.
  if (causal && scale && *scale <= 0) return {};
  at::Tensor addend;
  if (given(mask)) {
    const at::DimVector scores = {batch, heads, queries, keys};
    if (!(is_readable(*mask, dtype) || is_readable(*mask, at::kFloat)) ||
        (mask->dim() != 2 && mask->dim() != 4) || mask->size(-1) != keys ||
        !at::is_expandable_to(mask->sizes(), scores)) {
      return {};
    }
    addend = (mask->stride(-1) == 1 ? *mask : mask->contiguous()).expand(scores);
  }
  // The strides of empty_like(query), as in stock.
  const auto strides = query.is_non_overlapping_and_dense()
                           ? query.strides().vec()
                           : at::infer_dense_strides(query.sizes(), query.strides());
  if (strides[3] != 1) return {};

  INTEL_EXT_RECORD("attention");
  at::Tensor out = empty_result(query.sizes(), strides, dtype);
  at::Tensor log_sums =
      empty_result({batch, heads, queries}, {queries * heads, 1, heads}, at::kFloat);
  const bool finite = ops::launch({cpu::Attention{
      heads_of(query), heads_of(key), heads_of(value),
      addend.defined() ? heads_of(addend) : cpu::Heads{}, batch, heads, key.size(1), queries, keys,
      features, static_cast<float>(scale.value_or(1 / std::sqrt(features))), causal, heads_of(out),
      log_sums.mutable_data_ptr<float>()}});
  // How far an infinity spreads depends on which blocks are skipped, so that is left to stock.
  if (!finite) return {};
  return Pair(std::move(out), std::move(log_sums));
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
  const auto attended = attention(all[0], all[1], all[2], 0, false, addend, {});
  if (!attended) return {};
  const at::Tensor joined = std::get<0>(*attended).transpose(1, 2).reshape({batch, tokens, width});
  return Pair(at::linear(joined, out_weight, out_bias), at::Tensor());
}

}  // namespace intel_ext::overrides
