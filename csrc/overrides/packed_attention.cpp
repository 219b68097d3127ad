// Attention within each sequence, where all of a batch's lie end to end.

#include <ATen/ops/scaled_dot_product_attention.h>

#include <cmath>

#include "cpu/table.h"
#include "ops/route.h"
#include "overrides/attention.h"
#include "overrides/overrides.h"

namespace intel_ext::overrides {
namespace {

using Segments = std::vector<cpu::Segment>;

// Stock's result has its heads and tokens in the query's order.
std::array<int64_t, 4> result_strides(const at::Tensor& query, int64_t features) {
  const int64_t heads = query.size(1), tokens = query.size(2), all = heads * tokens * features;
  if (query.stride(1) > query.stride(2)) return {all, tokens * features, features, 1};
  return {all, features, heads * features, 1};
}

OptionalTensor on_our_kernel(Emitter& emit, const at::Tensor& query, const at::Tensor& key,
                             const at::Tensor& value, const Segments& segments, bool causal,
                             std::optional<double> scale) {
  const at::ScalarType dtype = query.scalar_type();
  for (const at::Tensor* t : {&query, &key, &value}) {
    if (!is_readable(*t, dtype) || t->stride(3) != 1) return {};
  }
  const int64_t heads = query.size(1), features = query.size(3);
  if (!is_live(kStockOps) || !is_left_by_autocast(query) || !ops::takes_products(dtype) ||
      key.sizes() != value.sizes() || key.size(3) != features || heads % key.size(1) != 0 ||
      scale.value_or(1) <= 0) {
    return {};
  }
  INTEL_EXT_RECORD("attention");
  const int64_t count = segments.size();
  const int64_t queries = std::ranges::max(segments, {}, &cpu::Segment::queries).queries;
  const int64_t keys = std::ranges::max(segments, {}, &cpu::Segment::keys).keys;
  at::Tensor out = emit.result(query.sizes(), result_strides(query, features), dtype);
  const auto packed_heads = [](const at::Tensor& t) {
    return cpu::Heads{t.const_data_ptr(), ops::dtype_of(t), 0, t.stride(1), t.stride(2)};
  };
  cpu::Attention a = {packed_heads(query),
                      packed_heads(key),
                      packed_heads(value),
                      {},
                      count,
                      heads,
                      key.size(1),
                      queries,
                      std::max<int64_t>(keys, 1),
                      features,
                      static_cast<float>(scale.value_or(1 / std::sqrt(features))),
                      causal,
                      packed_heads(out),
                      nullptr};
  a.method = attention_method(emit, a);
  const bool stands = emit.launch([a, segments] {
    cpu::Attention packed = a;
    packed.segments = segments.data();
    return ops::kernels().attention(packed, threads());
  });
  return stands ? OptionalTensor(out) : std::nullopt;
}

// scaled_dot_product_attention's arguments, with the segments of csrc/ops/packed_tokens.cpp for a
// mask.
OptionalTensor packed_attention(Emitter& emit, const at::Tensor& query, const at::Tensor& key,
                                const at::Tensor& value, at::IntArrayRef listed, double, bool,
                                std::optional<double> scale, bool shares_heads) {
  if (!shares_heads && (query.size(1) != key.size(1) || query.size(1) != value.size(1))) return {};
  const bool causal = listed[0];
  // Under `is_causal` stock would scale the hidden scores' minus infinity, which a mask spares.
  if (causal && scale.value_or(1) <= 0) return {};
  Segments segments;
  for (size_t i = 1; i < listed.size(); i += 4)
    segments.push_back({listed[i], listed[i + 1], listed[i + 2], listed[i + 3]});
  if (OptionalTensor out = on_our_kernel(emit, query, key, value, segments, causal, scale))
    return out;

  emit.once();
  at::Tensor out;
  for (const cpu::Segment& s : segments) {
    const at::Tensor part = at::scaled_dot_product_attention(
        query.narrow(2, s.first_query, s.queries), key.narrow(2, s.first_key, s.keys),
        value.narrow(2, s.first_key, s.keys), {}, 0, causal, scale, shares_heads);
    if (!out.defined()) {
      out = part.new_empty_strided({1, query.size(1), query.size(2), part.size(3)},
                                   result_strides(query, part.size(3)))
                .zero_();
    }
    out.narrow(2, s.first_query, s.queries).copy_(part);
  }
  return out;
}

const ops::Row kPackedAttentionRow = {"program::packed_attention", packed_attention};

}  // namespace
}  // namespace intel_ext::overrides
