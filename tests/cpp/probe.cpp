// Prints the errors of the public header's ops, then the ops in the third call of an archive.

#include <ATen/record_function.h>
#include <intel_ext/api.h>
#include <torch/script.h>

#include <iostream>

int main(int, char** arguments) {
  const torch::NoGradGuard no_grad;
  const auto x = torch::randn({2, 4, 6, 6}), weight = torch::randn({4, 4, 3, 3});
  const auto bias = torch::randn({4}), matrix = torch::randn({4, 6});
  const auto convolved = intel_ext::convolution(x, weight, bias, {.padding = {1}},
                                                {.before = x, .activation = "relu"});
  const auto product =
      intel_ext::linear(x, matrix, {}, {.activation = "leaky_relu", .activation_args = {0.5}});
  std::cout
      << (convolved - (torch::conv2d(x, weight, bias, 1, 1) + x).relu()).abs().max().item<float>()
      << "\n"
      << (product - torch::leaky_relu(torch::linear(x, matrix), 0.5)).abs().max().item<float>()
      << "\n";

  torch::jit::Module model = torch::jit::load(arguments[1]);
  const auto image = torch::randn({1, 3, 64, 64});
  for (int call = 0; call < 2; ++call) model.forward({image});
  at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& op) -> std::unique_ptr<at::ObserverContext> {
        std::cout << op.name() << "\n";
        return nullptr;
      }));
  model.forward({image});
}
