// A contender in C++. linked.py starts it and says when to take a turn, as for contenders.py.
//
// usage: linked ARCHIVE.pt|PACKAGE.pt2 INPUT_FILE THREADS OUTPUT_FILE

#include <ATen/Parallel.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <chrono>
#include <fstream>
#include <iostream>

namespace {

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

std::function<at::Tensor()> load(const std::string& path, const at::Tensor& input) {
  if (path.ends_with(".pt2")) {
    const auto package = std::make_shared<torch::inductor::AOTIModelPackageLoader>(path);
    return [=] { return package->run({input}).at(0); };
  }
  return
      [=, module = torch::jit::load(path)]() mutable { return module.forward({input}).toTensor(); };
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 5) return 2;
  at::set_num_threads(std::stoi(arguments[3]));
  const c10::InferenceMode inference;
  std::ifstream input(arguments[2], std::ios::binary);
  const std::vector<char> pickled(std::istreambuf_iterator<char>(input), {});
  const auto run = load(arguments[1], torch::jit::pickle_load(pickled).toTensor());
  run();  // TorchScript optimizes a graph on its second call
  run();
  const std::vector<char> output = torch::jit::pickle_save(run());
  std::ofstream(arguments[4], std::ios::binary).write(output.data(), output.size());
  std::cout << "{}" << std::endl;

  for (double seconds; std::cin >> seconds;) {
    std::vector<double> times;
    for (double start = now(), end = start + seconds; start < end || times.empty(); start = now()) {
      run();
      times.push_back(now() - start);
    }
    // The first call finds the caches cold.
    const size_t first = times.size() > 1;
    for (size_t i = first; i < times.size(); ++i) std::cout << (i == first ? "[" : ",") << times[i];
    std::cout << "]" << std::endl;
  }
}
