// Hands the kernels to the core library when libintel-ext-pt-cuda.so is loaded.

#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "ops/device/devices.h"

namespace intel_ext::cuda {
namespace {

void launch(const Work& work, int device) {
  const c10::cuda::CUDAGuard guard(device);
  const char* failure = launch_on(c10::cuda::getCurrentCUDAStream(device).stream(), work);
  TORCH_CHECK(failure == nullptr, "intel_ext: a kernel did not launch on cuda:", device, ": ",
              failure);
}

std::string obstacle(int device) {
  try {
    const c10::cuda::CUDAGuard guard(device);
    const char* failure = find_kernels();
    return failure ? failure : "";
  } catch (const c10::Error& error) {
    const std::string message = error.what_without_backtrace();
    return message.substr(0, message.find('\n'));
  }
}

constexpr Library kLibrary = {launch, obstacle};
[[maybe_unused]] const bool registered = (ops::add_device_kernels(c10::kCUDA, kLibrary), true);

}  // namespace
}  // namespace intel_ext::cuda
