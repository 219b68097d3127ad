// usage: probe ARCHIVE CALL [STEP...]
//
// Takes the steps, calls the archive three times on the tuple in CALL, prints the ops in the third
// call, and writes its result over CALL. Without arguments, prints the errors of the header's ops.

#include <ATen/record_function.h>
#include <dlfcn.h>
#include <intel_ext/api.h>
#include <torch/library.h>
#include <torch/script.h>

#include <fstream>
#include <iostream>

namespace intel_ext {
int64_t kept_bytes(const at::Tensor& weight);  // private, but exported
}

namespace {

void print_errors() {
  const auto print = [](const at::Tensor& ours, const at::Tensor& stock) {
    std::cout << (ours - stock).abs().max().item<float>() << "\n";
  };
  const auto x = torch::randn({2, 4, 6, 6}), weight = torch::randn({4, 4, 3, 3});
  const auto bias = torch::randn({4}), matrix = torch::randn({4, 6});
  print(intel_ext::convolution(x, weight, bias, {.padding = {1}},
                               {.before = x, .activation = "relu"}),
        (torch::conv2d(x, weight, bias, 1, 1) + x).relu());
  print(intel_ext::linear(x, matrix, {}, {.activation = "leaky_relu", .activation_args = {0.5}}),
        torch::leaky_relu(torch::linear(x, matrix), 0.5));
  const auto same_boxes = torch::tensor({0.f, 0.f, 4.f, 4.f}).expand({3, 4});
  print(intel_ext::batched_nms(same_boxes, torch::tensor({0.1, 0.3, 0.2}), torch::tensor({0, 1, 1}),
                               0.5),
        torch::tensor({1, 0}));
}

// As AOTInductor holds its constants: in storages that own nothing, made anew when it loads others.
void put_weights_in_blobs(const torch::jit::Module& model, std::vector<at::Tensor>& blobs) {
  size_t index = 0;
  for (at::Tensor weight : model.parameters()) {
    if (index == blobs.size()) blobs.push_back(weight.clone());
    weight.set_data(torch::from_blob(blobs[index++].data_ptr(), weight.sizes()));
  }
}

void run(const std::vector<std::string>& arguments) {
  std::vector<at::Tensor> blobs;
  torch::Library torchvision(torch::Library::FRAGMENT, "torchvision", {}, __FILE__, __LINE__);
  if (std::ranges::count(arguments, "own-nms")) {
    torchvision.def("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
                    [](const at::Tensor& boxes, const at::Tensor& scores, double threshold) {
                      std::cout << "own-nms\n";
                      return intel_ext::nms(boxes, scores, threshold);
                    });
  }
  for (const std::string& step : arguments) {
    if (step.find(".so") != step.npos)
      TORCH_CHECK(dlopen(step.c_str(), RTLD_LAZY | RTLD_GLOBAL), dlerror());
  }

  torch::jit::Module model = torch::jit::load(arguments[0]);
  std::ifstream file(arguments[1], std::ios::binary);
  const auto call = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});
  const std::vector<c10::IValue> inputs = call.toTupleRef().elements();
  for (const std::string& step : arguments) {
    if (step == "for-inference") model = torch::jit::optimize_for_inference(model);
    if (step == "optimize") intel_ext::optimize(model);
    if (step == "bf16") intel_ext::optimize(model, at::kBFloat16);
    if (step == "int8") intel_ext::optimize(model, at::kChar);
    if (step == "explain") std::cout << intel_ext::explain(model);
    if (step == "blobs") put_weights_in_blobs(model, blobs);
    if (step == "double-blobs") {
      model.forward(inputs);
      for (const at::Tensor& blob : blobs) blob.mul_(2);
      put_weights_in_blobs(model, blobs);
    }
  }

  for (int call = 0; call < 2; ++call) model.forward(inputs);
  if (!blobs.empty()) std::cout << "kept " << intel_ext::kept_bytes(*model.parameters().begin());
  const auto callback = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& op) -> std::unique_ptr<at::ObserverContext> {
        std::cout << "\n" << op.name();
        return nullptr;
      }));
  const c10::IValue result = model.forward(inputs);
  at::removeCallback(callback);
  const std::vector<char> bytes = torch::jit::pickle_save(result);
  std::ofstream(arguments[1], std::ios::binary).write(bytes.data(), bytes.size());
}

}  // namespace

int main(int count, char** arguments) try {
  const torch::NoGradGuard no_grad;
  count == 1 ? print_errors() : run({arguments + 1, arguments + count});
} catch (const c10::Error& error) {
  std::cerr << error.what_without_backtrace() << "\n";
  return 1;
}
