// Choosing tokens by their scores, for intel_ext/llm, without sorting the vocabulary.
//
// Scores are float32 [batch, token]. Each function returns nothing for any others, and for a row
// with NaN or with no finite highest score. Stock's code then runs, and raises what it raises.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/softmax.h>

#include <bit>
#include <cmath>
#include <span>

#include "ops/host.h"
#include "python/bindings.h"

namespace intel_ext::python {
namespace {

using Scores = std::span<const float>;

// Calls `visit(index)` for each score above `bound`, which it may raise, and for each NaN. Few
// pass, so they are looked for a vector at a time.
template <class Visit>
void each_above(Scores row, const float& bound, const Visit& visit) {
  constexpr size_t kAtOnce = 32;
  for (size_t first = 0; first < row.size(); first += kAtOnce) {
    if (first + kAtOnce <= row.size()) {
      int passes = 0;
      const float now = bound;
#pragma GCC unroll 1
      for (size_t i = 0; i < kAtOnce; ++i) passes |= !(row[first + i] <= now);
      if (!passes) continue;
    }
    for (size_t i = first; i < std::min(row.size(), first + kAtOnce); ++i) {
      if (!(row[i] <= bound)) visit(i);
    }
  }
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

// Where each row's highest score is.
std::optional<std::vector<int64_t>> likeliest(py::handle object) {
  if (!is_plain_tensor(object.ptr())) return {};
  const at::Tensor& scores = THPVariable_Unpack(object.ptr());
  if (!ops::is_plain(scores) || scores.scalar_type() != at::kFloat || scores.dim() != 2 ||
      scores.stride(1) != 1 || scores.requires_grad() || !ops::is_within_storage(scores)) {
    return {};
  }
  std::vector<int64_t> places;
  for (int64_t row = 0; row < scores.size(0); ++row) {
    if (places.emplace_back(highest(row_of(scores, row))) < 0) return {};
  }
  return places;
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
    std::ranges::transform(row, kept.mutable_data_ptr<float>() + r * row.size(),
                           [least = heap[0]](float x) { return x < least ? -INFINITY : x; });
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
  at::Tensor kept = at::softmax(scores, 1).contiguous();
  constexpr auto bucket = [](float p) { return std::bit_cast<uint32_t>(p) >> 19; };
  for (int64_t r = 0; r < scores.size(0); ++r) {
    const Scores row = row_of(scores, r);
    const std::span out(kept.mutable_data_ptr<float>() + r * row.size(), row.size());
    std::array<double, bucket(2.f)> masses = {};
    each_above(out, 0.f, [&](size_t i) { masses[bucket(out[i])] += out[i]; });
    uint32_t last = masses.size() - 1, edge = 0;
    while (masses[last] == 0) --last;
    double sum = 0;
    for (; edge < last && float(sum + masses[edge]) <= mass; ++edge) sum += masses[edge];

    std::vector<std::tuple<float, size_t, float>> close;  // score, token and probability
    const float lowest = std::bit_cast<float>(edge << 19);
    each_above(out, std::nextafter(lowest, -1.f), [&](size_t i) {
      if (bucket(out[i]) == edge) close.emplace_back(row[i], i, out[i]);
    });
    std::ranges::transform(out, row, out.begin(),
                           [lowest](float p, float x) { return p < lowest ? -INFINITY : x; });
    std::ranges::sort(close);
    size_t cut = 0;
    while (cut + (edge == last) < close.size() && float(sum += std::get<2>(close[cut])) <= mass)
      out[std::get<1>(close[cut++])] = -INFINITY;
    if (cut > 0 && cut < close.size() && std::get<0>(close[cut - 1]) == std::get<0>(close[cut]))
      return {};
  }
  return kept;
}

// The tokens of `multinomial(softmax(scores), 1)`, which divides each probability by an exponential
// draw and takes the highest. Each draw uses two words of the generator, but few need be computed.
std::optional<std::vector<int64_t>> draw_tokens(py::handle object, at::Generator generator) {
  std::optional<std::vector<int64_t>> tokens = likeliest(object);
  if (!tokens) return {};
  const at::Tensor probabilities = at::softmax(THPVariable_Unpack(object.ptr()), 1).contiguous();
  auto& source = *at::check_generator<at::CPUGeneratorImpl>(generator);
  const std::lock_guard lock(source.mutex_);
  at::mt19937 engine = source.engine();
  for (int64_t r = 0; r < probabilities.size(0); ++r) {
    const Scores row = row_of(probabilities, r);
    size_t drawn = 0;
    const auto pass = [&](size_t end) {
      for (; drawn < end; ++drawn) engine(), engine();
    };
    float best = 0;
    each_above(row, 0.f, [&](size_t i) {
      pass(i);
      ++drawn;
      const uint64_t high = engine() & 0x1fffff, low = engine();
      const double uniform = int64_t(high << 32 | low) * 0x1p-53;
      if (row[i] < 0.99 * best * uniform) return;  // the draw is at least `uniform`
      const float ratio = row[i] / float(-std::log1p(-uniform));
      if (ratio > best) best = ratio, (*tokens)[r] = i;
    });
    pass(row.size());
  }
  source.set_engine(engine);
  return tokens;
}

}  // namespace

void bind_sampling(py::module_& module) {
  module.def("likeliest", likeliest);
  module.def("keep_top_k", keep_top_k);
  module.def("drop_unlikely", drop_unlikely);
  module.def("draw_tokens", draw_tokens);
}

}  // namespace intel_ext::python
