// Classifies an image with an ImageNet model: a TorchScript archive, or an AOTInductor package. It
// names nothing of intel_ext, and is faster merely by being linked with it.

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/script.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <functional>
#include <iostream>
#include <string>
#include <vector>

namespace {

std::ifstream open(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot open " + path);
  return file;
}

using Model = std::function<torch::Tensor(const torch::Tensor&)>;

Model load_package(const std::string& path) {
  open(path);
  try {
    const auto package = std::make_shared<torch::inductor::AOTIModelPackageLoader>(path);
    return [package](const torch::Tensor& input) { return package->run({input}).at(0); };
  } catch (const c10::Error& error) {
    throw std::runtime_error(
        path + " did not load as an AOTInductor package: " + error.what_without_backtrace());
  }
}

Model load_archive(const std::string& path) {
  std::ifstream file = open(path);
  try {
    return [module = torch::jit::load(file)](const torch::Tensor& input) mutable {
      return module.forward({input}).toTensor();
    };
  } catch (const c10::Error& error) {
    throw std::runtime_error(
        path + " is cut short, or is not a TorchScript archive: " + error.what_without_backtrace());
  }
}

// A binary PPM, as [1, 3, height, width] with values from 0 to 1.
torch::Tensor load_image(const std::string& path) {
  std::ifstream file = open(path);
  const auto number = [&] {
    for (std::string comment; (file >> std::ws).peek() == '#';) std::getline(file, comment);
    int64_t value = 0;
    file >> value;
    return value;
  };
  std::string magic;
  file >> magic;
  const int64_t width = number(), height = number(), white = number();
  if (magic != "P6" || std::min(width, height) < 1 || std::max(width, height) > 20000 ||
      white != 255) {
    throw std::runtime_error(path + " is not a binary PPM image with 8 bits a channel");
  }
  const torch::Tensor pixels = torch::empty({1, height, width, 3}, torch::kByte);
  if (!file.ignore().read(static_cast<char*>(pixels.data_ptr()), pixels.numel())) {
    throw std::runtime_error(path + " is cut short");
  }
  return pixels.permute({0, 3, 1, 2}).contiguous() / 255.0;
}

// The middle square at 224 pixels, with ImageNet's mean and deviation taken out.
torch::Tensor prepare(const torch::Tensor& image) {
  const int64_t side = std::min(image.size(2), image.size(3));
  const torch::Tensor square =
      image.narrow(2, (image.size(2) - side) / 2, side).narrow(3, (image.size(3) - side) / 2, side);
  const torch::Tensor mean = torch::tensor({0.485, 0.456, 0.406}).view({3, 1, 1});
  const torch::Tensor deviation = torch::tensor({0.229, 0.224, 0.225}).view({3, 1, 1});
  return (torch::adaptive_avg_pool2d(square, {224, 224}) - mean) / deviation;
}

void classify(const std::vector<std::string>& paths) {
  const c10::InferenceMode inference;
  const Model model = paths[0].ends_with(".pt2") ? load_package(paths[0]) : load_archive(paths[0]);
  const torch::Tensor input = prepare(load_image(paths[1]));
  std::vector<std::string> labels;
  if (paths.size() > 2) {
    std::ifstream file = open(paths[2]);
    for (std::string line; std::getline(file, line);) labels.push_back(line);
  }

  // TorchScript optimizes a graph on its second call, so the median leaves the first ones out.
  torch::Tensor logits;
  std::vector<double> times;
  for (int call = 0; call < 15; ++call) {
    const auto start = std::chrono::steady_clock::now();
    logits = model(input)[0].to(torch::kFloat);
    times.push_back(
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
            .count());
  }
  std::sort(times.begin(), times.end());

  const auto [values, classes] = logits.topk(5);
  for (int64_t rank = 0; rank < 5; ++rank) {
    const size_t index = classes[rank].item<int64_t>();
    std::cout << "class " << index << "  logit " << values[rank].item<float>() << "  "
              << (index < labels.size() ? labels[index] : "") << "\n";
  }
  std::cout << times[times.size() / 2] << " ms a call\n";
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3 && count != 4) {
    std::cerr << "usage: classify MODEL.pt|MODEL.pt2 IMAGE.ppm [LABELS.txt]\n";
    return 2;
  }
  try {
    classify({arguments + 1, arguments + count});
  } catch (const std::exception& error) {
    std::cerr << "classify: " << error.what() << "\n";
    return 1;
  }
}
