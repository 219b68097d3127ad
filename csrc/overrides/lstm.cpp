// One direction of one layer of nn.LSTM, for inference.

#include <c10/core/GradMode.h>

#include "cpu/recurrence.h"
#include "cpu/table.h"
#include "ops/bound_epilogue.h"
#include "ops/checks.h"
#include "ops/route.h"
#include "overrides/kernels.h"

namespace intel_ext::overrides {
namespace {

constexpr int64_t kLstmMode = 2;
// The input's share of the gates is made for about this many rows at once, and stays in the cache.
constexpr int64_t kRowsAtOnce = 256;

}  // namespace

std::optional<std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>> lstm_layer(
    const at::Tensor& input, const at::Tensor& input_weight, const at::Tensor& hidden_weight,
    const at::Tensor& input_bias, const at::Tensor& hidden_bias, const at::Tensor& hidden,
    const at::Tensor& cell, bool reverse, at::IntArrayRef batch_sizes, int64_t mode,
    int64_t features, int64_t, bool has_biases, bool, bool, bool) {
  const at::ScalarType dtype = input.scalar_type();
  // Stock's backward pass reads a workspace that only its forward pass makes.
  if (c10::GradMode::is_enabled() || mode != kLstmMode || !batch_sizes.empty() ||
      !is_readable(input, dtype) || input.dim() != 3 || !ops::takes_products(dtype)) {
    return {};
  }
  const int64_t steps = input.size(0), batch = input.size(1), inputs = input.size(2);
  const int64_t width = 4 * features;
  const auto has = [&](const at::Tensor& t, at::IntArrayRef sizes) {
    return is_readable(t, dtype) && t.sizes() == sizes && t.is_contiguous();
  };
  if (!input.is_contiguous() || !has(input_weight, {width, inputs}) ||
      !has(hidden_weight, {width, features}) || !has(hidden, {batch, features}) ||
      !has(cell, {batch, features}) ||
      (has_biases && !(has(input_bias, {width}) && has(hidden_bias, {width})))) {
    return {};
  }

  INTEL_EXT_RECORD("lstm");
  const cpu::Kernels& k = ops::kernels();
  const cpu::Dtype kind = ops::dtype_of(dtype);
  const int64_t chunk = std::clamp<int64_t>(kRowsAtOnce / batch, 1, steps);
  const at::Tensor out = empty_result({steps, batch, features}, dtype);
  const at::Tensor shares = empty_result({chunk * batch, width}, at::kFloat);
  const at::Tensor gates = empty_result({batch, width}, at::kFloat);
  const at::Tensor state = cell.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  ops::Layer biased;
  if (has_biases) biased.operands.bias = input_bias.to(at::kFloat).add(hidden_bias);
  const ops::BoundEpilogue to_shares(ops::kLinear, biased, shares, 1);
  ops::Tail to_gates = ops::BoundEpilogue(ops::kLinear, {}, gates, 1).get();

  const auto linear = [&](const void* rows, int64_t count, const at::Tensor& weight) {
    const int64_t length = weight.size(1);
    return cpu::Linear{
        {rows, kind, length}, {weight.const_data_ptr(), kind, length}, count, length, width, kind};
  };
  const void* last = hidden.const_data_ptr();
  for (int64_t done = 0; done < steps; done += chunk) {
    const int64_t count = std::min(chunk, steps - done);
    const int64_t first = reverse ? steps - done - count : done;
    k.linear(linear(input[first].const_data_ptr(), count * batch, input_weight),
             to_shares.get().folded(), threads());
    for (int64_t i = 0; i < count; ++i) {
      const int64_t step = reverse ? count - 1 - i : i;
      to_gates.epilogue.before = {shares.const_data_ptr<float>() + step * batch * width,
                                  cpu::Dtype::f32, width};
      k.linear(linear(last, batch, hidden_weight), to_gates.folded(), threads());
      void* next = static_cast<char*>(out.mutable_data_ptr()) +
                   (first + step) * out.stride(0) * out.element_size();
      k.lstm_step({gates.const_data_ptr<float>(),
                   state.mutable_data_ptr<float>(),
                   {next, kind, features},
                   batch,
                   features},
                  threads());
      last = next;
    }
  }
  return std::tuple(out, out[reverse ? 0 : steps - 1].clone(), state.to(dtype), at::Tensor());
}

}  // namespace intel_ext::overrides
