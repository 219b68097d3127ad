// The kernels that sum down a tensor's channels, and the adding up of their pieces.
#pragma once

#include <vector>

#include "cpu/gradients.h"
#include "ops/activations.h"

namespace intel_ext::ops {

// `tensor`, or a copy, that is dense with its channels innermost.
at::Tensor channels_innermost(const at::Tensor& tensor, int64_t channel_axis);

// A float for each channel, padded for the kernels.
struct ChannelValues : std::vector<float> {
  ChannelValues() = default;
  explicit ChannelValues(int64_t channels, float value = 0);
  // From one value, or one for each channel; or `absent` if there are none.
  ChannelValues(int64_t channels, const OptionalTensor& values, float absent);

  at::Tensor tensor() const;
};

struct Statistics {
  ChannelValues mean;
  ChannelValues variance;  // biased
};
// Of dense rows.
Statistics batch_statistics(const cpu::Rows& input, int64_t rows);

// For a dense `gradient`, through this activation.
cpu::TailGradient gradient_pass(const at::Tensor& gradient, int64_t channels,
                                const Activation& activation, const ActivationArgs& args);

void run(const cpu::TailGradient& pass);
// Also returns the three sums that `cpu::TailGradient` describes.
std::array<ChannelValues, 3> run_and_sum(cpu::TailGradient pass);

}  // namespace intel_ext::ops
