// Choosing tokens by their scores, for intel_ext/llm, without sorting the vocabulary.
//
// Scores are float32 [batch, token]. Each function returns nothing for any others, and for a row
// with NaN or with no finite highest score. Stock's code then runs, and raises what it raises.

#include <ATen/ops/empty.h>

#include <bit>
#include <cmath>
#include <span>

#include "cpu/normalization.h"
#include "cpu/table.h"
#include "ops/generator.h"
#include "ops/host.h"
#include "python/bindings.h"

namespace intel_ext::python {
namespace {

using Scores = std::span<const float>;

// Loops of this length are compiled to vectors.
constexpr size_t kAtOnce = 32;

// Calls `visit(index)` for each score that `passes`. Few do, so they are looked for a vector at a
// time.
template <class Passes, class Visit>
void each_where(Scores row, const Passes& passes, const Visit& visit) {
  for (size_t first = 0; first < row.size(); first += kAtOnce) {
    if (first + kAtOnce <= row.size()) {
      int any = 0;
#pragma GCC unroll 1
      for (size_t i = 0; i < kAtOnce; ++i) any |= passes(row[first + i]);
      if (!any) continue;
    }
    for (size_t i = first; i < std::min(row.size(), first + kAtOnce); ++i) {
      if (passes(row[i])) visit(i);
    }
  }
}

// For each score above `bound`, which `visit` may raise, and for each NaN.
template <class Visit>
void each_above(Scores row, const float& bound, const Visit& visit) {
  each_where(row, [&](float score) { return !(score <= bound); }, visit);
}

// Writes each score whose measure is at least `least`, and minus infinity for the others.
void keep_from(Scores row, Scores measures, float least, float* out) {
  size_t first = 0;
  for (std::array<float, kAtOnce> kept; first + kAtOnce <= row.size(); first += kAtOnce) {
    for (size_t i = 0; i < kAtOnce; ++i) {
      const float score = row[first + i];
      kept[i] = measures[first + i] < least ? -INFINITY : score;
    }
    std::ranges::copy(kept, out + first);
  }
  for (size_t i = first; i < row.size(); ++i) out[i] = measures[i] < least ? -INFINITY : row[i];
}

// The first of the highest, or -1.
int64_t highest(Scores row) {
  float peak = -INFINITY;
  int64_t place = -1;
  bool has_nan = false;
  each_above(row, peak, [&](size_t i) {
    has_nan |= std::isnan(row[i]);
    peak = has_nan ? INFINITY : row[i], place = i;
  });
  return std::isfinite(peak) ? place : -1;
}

Scores row_of(const at::Tensor& scores, int64_t row) {
  return {scores.const_data_ptr<float>() + row * scores.stride(0), size_t(scores.size(1))};
}

// The tensor, if it is a plain matrix of this dtype whose rows are dense.
const at::Tensor* matrix_of(py::handle object, at::ScalarType dtype) {
  if (!is_plain_tensor(object.ptr())) return nullptr;
  const at::Tensor& t = THPVariable_Unpack(object.ptr());
  const bool fits = (dtype == at::kLong ? ops::is_plain_index(t) : ops::is_plain(t)) &&
                    t.scalar_type() == dtype && t.dim() == 2 && t.stride(1) == 1 &&
                    !t.requires_grad() && ops::is_within_storage(t);
  return fits ? &t : nullptr;
}

void soften(Scores row, float* probabilities) {
  ops::kernels().softmax({row.data(), probabilities, cpu::Dtype::f32, 1, std::ssize(row)},
                         threads());
}

// Where each row's highest score is.
std::optional<std::vector<int64_t>> likeliest(py::handle object) {
  if (!matrix_of(object, at::kFloat)) return {};
  const at::Tensor& scores = THPVariable_Unpack(object.ptr());
  std::vector<int64_t> places;
  for (int64_t row = 0; row < scores.size(0); ++row) {
    if (places.emplace_back(highest(row_of(scores, row))) < 0) return {};
  }
  return places;
}

// Lowers the scores of the tokens that each row has had, by a factor.
ops::OptionalTensor penalize(py::handle object, py::handle earlier, float penalty) {
  const at::Tensor *scores = matrix_of(object, at::kFloat), *tokens = matrix_of(earlier, at::kLong);
  if (!scores || !tokens || tokens->size(0) != scores->size(0)) return {};
  at::Tensor lowered = at::empty(scores->sizes(), scores->options());
  for (int64_t r = 0; r < scores->size(0); ++r) {
    const Scores row = row_of(*scores, r);
    float* const out = lowered.mutable_data_ptr<float>() + r * row.size();
    std::ranges::copy(row, out);
    const int64_t* first = tokens->const_data_ptr<int64_t>() + r * tokens->stride(0);
    for (const uint64_t token : std::span(first, tokens->size(1))) {
      if (token >= row.size()) return {};
      out[token] = row[token] < 0 ? row[token] * penalty : row[token] / penalty;
    }
  }
  return lowered;
}

// Minus infinity in place of each score below the k-th highest.
ops::OptionalTensor keep_top_k(py::handle object, size_t k) {
  if (k == 0 || !likeliest(object)) return {};
  const at::Tensor& scores = THPVariable_Unpack(object.ptr());
  at::Tensor kept = at::empty(scores.sizes(), scores.options());
  std::vector<float> heap;  // the lowest on top
  for (int64_t r = 0; r < scores.size(0); ++r) {
    const Scores row = row_of(scores, r);
    heap.assign(std::min(k, row.size()), -INFINITY);
    each_above(row, heap[0], [&](size_t i) {
      std::ranges::pop_heap(heap, std::greater());
      heap.back() = row[i];
      std::ranges::push_heap(heap, std::greater());
    });
    keep_from(row, row, heap[0], kept.mutable_data_ptr<float>() + r * row.size());
  }
  return kept;
}

// Minus infinity in place of the lowest scores, for as long as their probabilities sum to at most
// `mass`. At least one stays. Nothing if the cut falls between equal scores, where stock's sort
// decides.
//
// The probabilities are summed by their leading bits, and only those are sorted whose bucket the
// sum ends in.
ops::OptionalTensor drop_unlikely(py::handle object, float mass) {
  if (!likeliest(object)) return {};
  const at::Tensor& scores = THPVariable_Unpack(object.ptr());
  at::Tensor kept = at::empty(scores.sizes(), scores.options());
  constexpr auto bucket = [](float p) { return std::bit_cast<uint32_t>(p) >> 19; };
  for (int64_t r = 0; r < scores.size(0); ++r) {
    const Scores row = row_of(scores, r);
    const std::span out(kept.mutable_data_ptr<float>() + r * row.size(), row.size());
    soften(row, out.data());
    std::array<double, bucket(2.f)> masses = {};
    for (const float p : out) masses[bucket(p)] += p;
    uint32_t last = masses.size() - 1, edge = 0;
    while (masses[last] == 0) --last;
    double sum = 0;
    for (; edge < last && float(sum + masses[edge]) <= mass; ++edge) sum += masses[edge];

    std::vector<std::tuple<float, size_t, float>> close;  // score, token and probability
    each_where(
        out, [&](float p) { return bucket(p) == edge; },
        [&](size_t i) { close.emplace_back(row[i], i, out[i]); });
    keep_from(row, out, std::bit_cast<float>(edge << 19), out.data());
    std::ranges::sort(close);
    size_t cut = 0;
    while (cut + (edge == last) < close.size() && float(sum += std::get<2>(close[cut])) <= mass)
      out[std::get<1>(close[cut++])] = -INFINITY;
    if (cut > 0 && cut < close.size() && std::get<0>(close[cut - 1]) == std::get<0>(close[cut]))
      return {};
  }
  return kept;
}

// The tokens of `multinomial(softmax(scores), 1)`.
std::optional<std::vector<int64_t>> draw_tokens(py::handle object, at::Generator generator) {
  std::optional<std::vector<int64_t>> tokens = likeliest(object);
  if (!tokens) return {};
  const at::Tensor& scores = THPVariable_Unpack(object.ptr());
  const at::Tensor room = at::empty({scores.size(1)}, scores.options());
  float* const probabilities = room.mutable_data_ptr<float>();
  ops::with_twister(
      *at::check_generator<at::CPUGeneratorImpl>(generator), [&](cpu::Twister& twister) {
        for (int64_t r = 0; r < scores.size(0); ++r) {
          soften(row_of(scores, r), probabilities);
          (*tokens)[r] = ops::kernels().multinomial(twister, probabilities, scores.size(1));
        }
      });
  return tokens;
}

}  // namespace

void bind_sampling(py::module_& module) {
  module.def("likeliest", likeliest);
  module.def("penalize", penalize);
  module.def("keep_top_k", keep_top_k);
  module.def("drop_unlikely", drop_unlikely);
  module.def("draw_tokens", draw_tokens);
}

}  // namespace intel_ext::python
