// The rows by which csrc/program/packing.cpp moves between [batch, token] and [1, kept tokens].
//
// `axes` are a tensor's batch axis, token axis and rank, and `grid` is the whole's two sizes. An
// index of tokens counts through the batch, and is None where there is no padding.

#include <ATen/InferSize.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/tensor.h>

#include <cstring>

#include "ops/host.h"
#include "ops/table.h"

namespace intel_ext::ops {
namespace {

using Indexes = std::vector<int64_t>;

// Which keys a sequence's queries see.
struct Sight {
  Indexes real;                               // the tokens that any query sees
  bool sees_all = true, sees_earlier = true;  // of those, for each kept query
};

// `mask` is [query, key], with adjacent keys.
Sight sight_of(const at::Tensor& mask) {
  const int64_t tokens = mask.size(0), stride = mask.stride(0);
  const auto* rows = static_cast<const uint8_t*>(mask.const_data_ptr());
  std::vector<uint8_t> seen(tokens), none(tokens);
  for (int64_t query = 0; query < (stride ? tokens : 1); ++query) {
    for (int64_t key = 0; key < tokens; ++key) seen[key] |= rows[query * stride + key];
  }
  Sight sight;
  for (int64_t query = 0; query < tokens; ++query) {
    if (seen[query]) sight.real.push_back(query);
    if (!seen[query] && query > 0) continue;
    const uint8_t* row = rows + query * stride;
    sight.sees_all &= !std::memcmp(row, seen.data(), tokens);
    sight.sees_earlier &= !std::memcmp(row, seen.data(), query + 1) &&
                          !std::memcmp(row + query + 1, none.data(), tokens - query - 1);
  }
  return sight;
}

// In stock, a hidden token that is not finite, or whose products overflow, spreads to all others.
bool is_moderate(const at::Tensor& t) {
  return !t.is_floating_point() || at::linalg_vector_norm(t.to(at::kFloat)).item<float>() < 1e18f;
}

// Takes [batch, token, feature], and attention's mask. Returns:
//   the grid;
//   the index of the kept tokens: the real ones, and after them the first ones that are padding;
//   the index of the real ones;
//   their segments: whether they are causal, and then each one's fields of `cpu::Segment`;
//   the index of the first tokens, and their places among the kept;
//   their segments as queries, with the kept as keys.
bool find_tokens(Emitter& emit, Stack& stack) {
  const at::Tensor input = stack[0].toTensor();
  if (input.dim() != 3 || input.numel() == 0) return false;
  const int64_t batch = input.size(0), tokens = input.size(1);
  std::vector<Sight> sights;
  if (stack[1].isTensor()) {
    emit.once();
    const at::Tensor& mask = stack[1].toTensor();
    if (mask.scalar_type() != at::kBool || mask.dim() != 4 || mask.size(1) != 1 ||
        mask.size(3) != tokens || (mask.stride(3) != 1 && tokens > 1) ||
        (mask.size(0) != batch && mask.size(0) != 1) ||
        (mask.size(2) != tokens && mask.size(2) != 1)) {
      return false;
    }
    const at::Tensor whole = mask.select(1, 0).expand({batch, tokens, tokens});
    for (int64_t i = 0; i < batch; ++i) sights.push_back(sight_of(whole[i]));
  }
  const bool is_causal = !std::ranges::all_of(sights, &Sight::sees_all);
  if (is_causal && !std::ranges::all_of(sights, &Sight::sees_earlier)) return false;

  Indexes kept, extras, firsts, places, segments = {is_causal}, first_segments = {false};
  int64_t real = sights.empty() ? batch * tokens : 0;
  for (const Sight& sight : sights) real += sight.real.size();
  for (int64_t i = 0, first = 0, count = 0; i < batch; ++i, first += count) {
    count = sights.empty() ? tokens : sights[i].real.size();
    const bool starts_real = sights.empty() || (count > 0 && sights[i].real[0] == 0);
    const int64_t first_sees = is_causal ? starts_real : count;
    firsts.push_back(i * tokens);
    places.push_back(starts_real ? first : real + extras.size());
    first_segments.insert(first_segments.end(), {i, 1, first, first_sees});
    if (count > 0) segments.insert(segments.end(), {first, count, first, count});
    if (!starts_real) {
      segments.insert(segments.end(), {places[i], 1, first, first_sees});
      extras.push_back(i * tokens);
    }
    for (int64_t k = 0; !sights.empty() && k < count; ++k)
      kept.push_back(i * tokens + sights[i].real[k]);
  }
  stack = {Indexes{batch, tokens}, {}, {}, segments, {}, {}, first_segments};
  if (real == batch * tokens) return !is_causal || is_moderate(input);
  kept.insert(kept.end(), extras.begin(), extras.end());
  stack[1] = at::tensor(kept);
  stack[2] = stack[1].toTensor().narrow(0, 0, real);
  stack[4] = at::tensor(firsts);
  stack[5] = at::tensor(places);
  return true;
}

bool is_permuted(const at::Tensor& t) {
  int64_t last = INT64_MAX;
  for (int64_t i = 0; i < t.dim(); ++i) {
    if (t.size(i) > 1 && t.stride(i) > 0 && t.stride(i) > std::exchange(last, t.stride(i)))
      return true;
  }
  return false;
}

// What is the same for all tokens stays as it is, and so does a number.
std::optional<c10::IValue> pack_tokens(Emitter& emit, const c10::IValue& value,
                                       at::IntArrayRef axes, at::IntArrayRef grid,
                                       const OptionalTensor& kept) {
  if (!value.isTensor()) return value;
  at::Tensor t = value.toTensor();
  if (t.dim() > axes[2] || (kept && !is_moderate(t))) return {};
  // Stock would pass such a layout on.
  if (axes[1] == 1 && is_permuted(t)) return {};
  while (t.dim() < axes[2]) t = t.unsqueeze(0);
  if (t.size(axes[0]) == 1 && t.size(axes[1]) == 1) return value;
  t = t.movedim(axes.slice(0, 2), {0, 1});
  at::DimVector sizes(t.sizes());
  std::ranges::copy(grid, sizes.begin());
  t = t.expand(sizes).flatten(0, 1);
  if (kept) t = t.index_select(0, *kept);
  return emit.view_or_copy(t.unsqueeze(0).movedim({0, 1}, axes.slice(0, 2)), value.toTensor());
}

c10::IValue first_tokens(Emitter& emit, const c10::IValue& value, at::IntArrayRef axes,
                         at::IntArrayRef grid, const OptionalTensor& places) {
  if (!value.isTensor()) return value;
  const at::Tensor& t = value.toTensor();
  const int64_t axis = axes[1] - axes[2];
  if (t.dim() < -axis || t.size(axis) == 1) return value;
  if (places) return emit.once(), t.index_select(axis, *places);
  const at::Tensor firsts = t.slice(axis, 0, {}, grid[1]);
  // A residual must be dense.
  return axes[1] == 1 ? emit.view_or_copy(firsts.contiguous(), t) : firsts;
}

// Tokens that `rows` lacks are zeros. Without an index, it has all of them or else the first ones.
OptionalTensor unpack_tokens(Emitter& emit, const at::Tensor& rows, at::IntArrayRef,
                             at::IntArrayRef grid, const OptionalTensor& index) {
  if (!rows.is_contiguous()) return {};
  at::DimVector sizes(rows.sizes());
  std::ranges::copy(grid, sizes.begin());
  if (!index && rows.size(1) == grid[0] * grid[1])
    return emit.view_or_copy(rows.reshape(sizes), rows);
  emit.once();
  at::Tensor whole = rows.new_zeros(sizes);
  if (index) {
    whole.flatten(0, 1).index_copy_(0, *index, rows[0].narrow(0, 0, index->numel()));
  } else {
    whole.select(1, 0).copy_(rows[0]);
  }
  return whole;
}

// Passes `factor` on, if it is zero for all tokens but the `real` ones.
OptionalTensor check_hides_padding(Emitter& emit, const at::Tensor& factor, at::IntArrayRef axes,
                                   at::IntArrayRef grid, const OptionalTensor& real) {
  if (!real) return factor;
  emit.once();
  if (factor.dim() != axes[2] || factor.sizes().slice(0, 2) != grid) return {};
  const at::Tensor is_read = factor.flatten(2).any(2).flatten();
  return is_read.index_fill(0, *real, false).any().item<bool>() ? std::nullopt
                                                                : OptionalTensor(factor);
}

// For questions about its sizes.
OptionalTensor like_unpacked(Emitter&, const at::Tensor& rows, at::IntArrayRef axes,
                             at::IntArrayRef grid) {
  at::DimVector sizes(rows.sizes());
  sizes[axes[0]] = grid[0];
  sizes[axes[1]] = grid[1];
  return rows.as_strided(sizes, at::DimVector(sizes.size(), 0));
}

// `shape` is for the whole, and must leave its grid as it is.
template <bool kMayCopy>
OptionalTensor reshape_tokens(Emitter& emit, const at::Tensor& rows, at::IntArrayRef shape,
                              at::IntArrayRef grid) {
  at::DimVector sizes = at::infer_size_dv(shape, rows.numel() / rows.size(1) * grid[0] * grid[1]);
  if (sizes[0] != grid[0] || sizes[1] != grid[1]) return {};
  sizes[0] = 1;
  sizes[1] = rows.size(1);
  return emit.view_or_copy(kMayCopy ? rows.reshape(sizes) : rows.view(sizes), rows);
}

// For the rows whose first operand may be of any type.
template <class Function>
Emit on_any_value(Function function) {
  return [function](Emitter& emit, Stack& stack) {
    const std::optional<c10::IValue> result =
        function(emit, stack[0], stack[1].toDimVector(), stack[2].toDimVector(),
                 stack[3].toOptional<at::Tensor>());
    if (result) stack.assign(1, *result);
    return result.has_value();
  };
}

const Row kPackingRows[] = {{"program::find_tokens", Emit(find_tokens)},
                            {"program::pack_tokens", on_any_value(pack_tokens)},
                            {"program::first_tokens", on_any_value(first_tokens)},
                            {"program::unpack_tokens", unpack_tokens},
                            {"program::check_hides_padding", check_hides_padding},
                            {"program::like_unpacked", like_unpacked},
                            {"program::reshape_tokens", reshape_tokens<true>},
                            {"program::view_tokens", reshape_tokens<false>}};

}  // namespace
}  // namespace intel_ext::ops
