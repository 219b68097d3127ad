#include "ops/autograd/row_norms.h"

#include "cpu/table.h"
#include "ops/channel_sums.h"
#include "ops/host.h"
#include "runtime/memory.h"

namespace intel_ext::ops {
namespace {

// Equal terms all round the same way, and this many lose about 1e-6.
constexpr int64_t kRowsInPiece = 64;

}  // namespace

NormGradients norm_gradients(const NormBackward& b) {
  INTEL_EXT_RECORD("row_norm_gradient");
  const at::Tensor gradient = b.gradient.contiguous(), input = b.input.contiguous();
  const int64_t rows = input.numel() / b.columns;
  const int64_t pieces =
      std::max((rows - 1) / kRowsInPiece + 1, std::min<int64_t>(rows / 8, threads().count));
  const ChannelValues weight(b.columns, b.weight, 1);
  const int64_t stride = weight.size();
  const auto of_rows = [&](const at::Tensor& t) {
    return t.defined() ? ChannelValues(rows, t, 0) : ChannelValues();
  };
  const ChannelValues mean = of_rows(b.mean), inverse = of_rows(b.inverse_deviation);

  NormGradients found;
  at::Tensor sums;
  if (b.for_input) found.input = empty_result(input.sizes(), input.scalar_type());
  if (b.for_parameters) sums = empty_result({pieces, 2, stride}, at::kFloat);
  kernels().norm_gradient({{dtype_of(input), rows, b.columns, pieces, stride},
                           gradient.const_data_ptr(),
                           input.const_data_ptr(),
                           weight.data(),
                           mean.empty() ? nullptr : mean.data(),
                           inverse.empty() ? nullptr : inverse.data(),
                           static_cast<float>(b.epsilon),
                           b.for_input ? found.input.mutable_data_ptr() : nullptr,
                           b.for_parameters ? sums.mutable_data_ptr<float>() : nullptr},
                          threads());
  if (b.for_parameters) {
    found.weight = sums.select(1, 0).narrow(1, 0, b.columns).sum(0);
    if (b.mean.defined()) found.bias = sums.select(1, 1).narrow(1, 0, b.columns).sum(0);
  }
  return found;
}

}  // namespace intel_ext::ops
