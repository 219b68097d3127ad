#include "ops/activations.h"

#include <ATen/ops/_prelu_kernel.h>
#include <ATen/ops/elu.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/hardsigmoid.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/hardtanh.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/mish.h>
#include <ATen/ops/selu.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>

#include <torch/headeronly/version.h>

#include <cmath>
#include <limits>

namespace intel_ext::ops {
namespace {

using Kernel = cpu::Activation;
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kSeluAlpha = 1.6732632423543772;
constexpr double kSeluScale = 1.0507009873554805;

#define TWIN(expression)                                      \
  [](at::Tensor& y, [[maybe_unused]] const ActivationArgs& a, \
     [[maybe_unused]] const at::Tensor& slope) -> at::Tensor { return expression; }

// hardtanh and clamp differ in their gradients at the bounds.
const Activation kActivations[] = {
    {"none", 0, {}, Kernel::none, TWIN(y)},
    {"relu", 0, {0, kInfinity}, Kernel::clamp, TWIN(y.relu_())},
    {"relu6", 0, {0, 6}, Kernel::clamp, TWIN(at::hardtanh(y, 0, 6))},
    {"hardtanh", 2, {-1, 1}, Kernel::clamp, TWIN(at::hardtanh(y, a[0], a[1]))},
    {"clamp", 2, {-kInfinity, kInfinity}, Kernel::clamp, TWIN(y.clamp(a[0], a[1]))},
    {"leaky_relu", 1, {0.01}, Kernel::leaky_relu, TWIN(at::leaky_relu(y, a[0]))},
    {"prelu", 0, {}, Kernel::prelu, TWIN(at::_prelu_kernel(y, slope))},
    {"elu", 1, {1, 1}, Kernel::elu, TWIN(at::elu(y, a[0]))},
    {"selu", 0, {kSeluAlpha * kSeluScale, kSeluScale}, Kernel::elu, TWIN(at::selu(y))},
    {"gelu", 0, {}, Kernel::gelu, TWIN(at::gelu(y))},
    {"gelu_tanh", 0, {}, Kernel::gelu_tanh, TWIN(at::gelu(y, "tanh"))},
    {"silu", 0, {}, Kernel::silu, TWIN(at::silu(y))},
    {"sigmoid", 0, {}, Kernel::sigmoid, TWIN(y.sigmoid())},
    {"hardsigmoid", 0, {}, Kernel::hardsigmoid, TWIN(at::hardsigmoid(y))},
    {"hardswish", 0, {}, Kernel::hardswish, TWIN(at::hardswish(y))},
    {"mish", 0, {}, Kernel::mish, TWIN(at::mish(y))},
    {"tanh", 0, {}, Kernel::tanh, TWIN(y.tanh())},
    {"softplus", 2, {1, 20}, Kernel::softplus, TWIN(at::softplus(y, a[0], a[1]))},
    {"softsign", 0, {}, Kernel::softsign, TWIN(y.div(y.abs().add(1)))},
};

}  // namespace

std::pair<float, float> Activation::for_gradient(const ActivationArgs& args) const {
  float alpha = args[0], beta = args[1];
  if (kernel == cpu::Activation::clamp) {
    // Up to torch 2.13, `clamp` passes the gradient at its bounds, unlike the others.
    if (name == "clamp" && TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14) {
      alpha = std::nextafter(alpha, -INFINITY);
      beta = std::nextafter(beta, INFINITY);
    }
    for (float* bound : {&alpha, &beta}) *bound = std::isinf(*bound) ? NAN : *bound;
  }
  return {alpha, beta};
}

at::ArrayRef<Activation> activations() { return kActivations; }

const Activation& find_activation(const char* op, std::string_view name) {
  for (const Activation& activation : kActivations) {
    if (activation.name == name) return activation;
  }
  std::string known;
  for (const Activation& activation : kActivations) {
    known.append(known.empty() ? "" : ", ").append(activation.name);
  }
  TORCH_CHECK_VALUE(false, op, ": expected an activation among ", known, ", but got '", name, "'");
}

}  // namespace intel_ext::ops
