// The devices other than the CPU, and the route that the ops take on each.
#pragma once

#include <string>

#include "cuda/kernels.h"
#include "ops/calls.h"

namespace intel_ext::ops {

enum class DeviceRoute {
  twin,
  kernels,  // torch's convolution or product, then our kernel for the rest
  onednn,   // torch's fused oneDNN ops where they are exact, and otherwise the twin
};

// What this process has for a kind of device.
struct Capabilities {
  bool kernels;
  bool onednn_ops;
};

INTEL_EXT_API DeviceRoute device_route(c10::DeviceType type, at::ScalarType dtype,
                                       Capabilities has);

// For this tensor's device. It loads that device's library on first use.
INTEL_EXT_API DeviceRoute device_route(const at::Tensor& tensor, at::ScalarType dtype);

// Whether the tensor takes a device's routes rather than the CPU's.
INTEL_EXT_API bool is_on_device(const at::Tensor& tensor);

// Whether a device's kernels can read this tensor.
INTEL_EXT_API bool has_device_kernels(const at::Tensor& tensor);

// Returns why the library is not there, or nothing once it is.
INTEL_EXT_API std::string load_device_library(c10::DeviceType type);

// Why the kernels that we have for this kind of device do not run on this one; empty if they do, or
// if we have none. Each GPU is asked once.
INTEL_EXT_API std::string device_obstacle(c10::Device device);

// A device's library calls this as it is loaded.
INTEL_EXT_API void add_device_kernels(c10::DeviceType type, const cuda::Library& library);

void launch_on_device(const cuda::Work& work, const at::Tensor& where);

// Absent if the tensor is. It must be dense.
cuda::Values values_of(const OptionalTensor& tensor);

// Whether rows of this length, in all these tensors, can be moved a pack at a time.
bool can_pack(int64_t columns, std::initializer_list<cuda::Values> all);

// For tests: CPU tensors take this device's routes, with `library` for its kernels.
INTEL_EXT_API void simulate_device(c10::Device device, const cuda::Library& library);

}  // namespace intel_ext::ops
