// For tests: plays each of a kernel's threads in turn, on the CPU.

#include <stdexcept>

#include "cuda/detection_threads.h"
#include "cuda/layer_threads.h"

namespace intel_ext::cuda {
namespace {

struct PlayedWarp {
  template <class Body>
  void each(const Body& body) const {
    for (int lane = 0; lane < kWarp; ++lane) body(lane);
  }

  template <class Term>
  float sum(const Term& term) const {
    float total = 0;
    each([&](int lane) { total += term(lane); });
    return total;
  }
};

std::string obstacle(int device) {
  return device % 2 == 0 ? "" : "no kernel image is available for execution on the device";
}

void launch(const Work& work, int device) {
  if (device % 2) throw std::runtime_error(obstacle(device));
  std::visit(
      [&](const auto& kind) {
        for (int64_t unit = count_of(kind) - 1; unit >= (device > 0); --unit)
          run(kind, unit, PlayedWarp());
      },
      work);
}

}  // namespace

const Library kSimulation = {launch, obstacle};

}  // namespace intel_ext::cuda
