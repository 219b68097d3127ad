#include "ops/channel_sums.h"

#include "cpu/table.h"
#include "ops/host.h"
#include "ops/layout.h"
#include "runtime/memory.h"

namespace intel_ext::ops {
namespace {

// A float holds the sum of this many rows to about 1e-6. The pieces are added in double.
constexpr int64_t kMostRows = 2048;
// With fewer, adding the pieces up would take longer than making them.
constexpr int64_t kFewestRows = 32;

cpu::Columns columns_of(cpu::Dtype dtype, int64_t rows, int64_t channels) {
  const int64_t shares = std::min<int64_t>(4 * threads().count, rows / kFewestRows);
  return {dtype, rows, channels, std::max(shares, (rows + kMostRows - 1) / kMostRows),
          (channels / cpu::kChannelPadding + 1) * cpu::kChannelPadding};
}

at::Tensor empty_sums(const cpu::Columns& shape, int64_t count) {
  return empty_result({shape.pieces, count, shape.stride}, at::kFloat);
}

}  // namespace

at::Tensor channels_innermost(const at::Tensor& tensor, int64_t channel_axis) {
  return channel_axis == tensor.dim() - 1 ? tensor.contiguous() : to_channels_last(tensor);
}

ChannelValues::ChannelValues(int64_t channels, float value)
    : std::vector<float>(channels + cpu::kChannelPadding, value) {}

ChannelValues::ChannelValues(int64_t channels, const OptionalTensor& values, float absent)
    : ChannelValues(channels, absent) {
  if (!given(values)) return;
  const at::Tensor dense = values->contiguous();
  kernels().convert(data(), cpu::Dtype::f32, dense.const_data_ptr(), dtype_of(dense), dense.numel(),
                    cpu::Dtype::f32);
  if (dense.numel() == 1) std::fill(begin() + 1, end(), front());
}

at::Tensor ChannelValues::tensor() const {
  at::Tensor result = empty_result({std::ssize(*this) - cpu::kChannelPadding}, at::kFloat);
  std::copy_n(data(), result.numel(), result.mutable_data_ptr<float>());
  return result;
}

Statistics batch_statistics(const cpu::Rows& input, int64_t rows) {
  const int64_t channels = input.stride;
  const cpu::Columns shape = columns_of(input.dtype, rows, channels);
  const at::Tensor pieces = empty_sums(shape, 2);
  float* sums = pieces.mutable_data_ptr<float>();
  kernels().moments({shape, input.data, sums}, threads());

  std::vector<double> mean(channels), squares(channels);
  for (int64_t piece = 0; piece < shape.pieces; ++piece, sums += 2 * shape.stride) {
    const int64_t earlier = shape.rows * piece / shape.pieces;
    const double share = 1 - double(earlier) / (shape.rows * (piece + 1) / shape.pieces);
    for (int64_t c = 0; c < channels; ++c) {
      const double step = sums[c] - mean[c];
      mean[c] += step * share;
      squares[c] += sums[shape.stride + c] + step * step * share * earlier;
    }
  }
  Statistics result = {ChannelValues(channels), ChannelValues(channels)};
  kernels().convert(result.mean.data(), cpu::Dtype::f32, input.data, shape.dtype, channels,
                    cpu::Dtype::f32);
  for (int64_t c = 0; c < channels; ++c) {
    result.mean[c] += mean[c];
    result.variance[c] = squares[c] / shape.rows;
  }
  return result;
}

cpu::TailGradient gradient_pass(const at::Tensor& gradient, int64_t channels,
                                const Activation& activation, const ActivationArgs& args) {
  const auto [alpha, beta] = activation.for_gradient(args);
  return {columns_of(dtype_of(gradient), gradient.numel() / channels, channels),
          gradient.const_data_ptr(), activation.kernel, alpha, beta};
}

void run(const cpu::TailGradient& pass) { kernels().tail_gradient(pass, threads()); }

std::array<ChannelValues, 3> run_and_sum(cpu::TailGradient pass) {
  const cpu::Columns& shape = pass.shape;
  const at::Tensor pieces = empty_sums(shape, 6);
  pass.sums = pieces.mutable_data_ptr<float>();
  run(pass);
  std::vector<double> totals(3 * shape.stride);
  for (int64_t piece = 0; piece < shape.pieces; ++piece) {
    const float* own = pass.sums + 6 * piece * shape.stride;
    for (size_t i = 0; i < totals.size(); ++i) totals[i] += own[i];
  }
  std::array<ChannelValues, 3> sums;
  for (size_t i = 0; i < sums.size(); ++i) {
    sums[i] = ChannelValues(shape.columns);
    std::copy_n(&totals[i * shape.stride], shape.columns, sums[i].data());
  }
  return sums;
}

}  // namespace intel_ext::ops
