#include "ops/device/devices.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <dlfcn.h>

#include <atomic>
#include <mutex>

#include "ops/device/layers.h"
#include "ops/host.h"
#include "ops/steps.h"

namespace intel_ext::ops {
namespace {

struct Device {
  c10::DeviceType type;
  const char* library;  // of our kernels, which lies beside this one
  bool uses_onednn;

  std::atomic<cuda::Launch> launch = nullptr;
  std::once_flag tried = {};
  std::string failure = {};
};

// The one place that names devices. Any other runs the twins.
Device devices[] = {
    {c10::kCUDA, "libintel-ext-pt-cuda.so", false},
    {c10::kXPU, nullptr, true},
};

std::atomic<c10::DeviceType> simulated_type = c10::kCPU;
std::atomic<cuda::Launch> simulated_launch = nullptr;

Device* find_device(c10::DeviceType type) {
  Device* found = std::ranges::find(devices, type, &Device::type);
  return found == std::end(devices) ? nullptr : found;
}

cuda::Launch launch_for(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return simulated_launch;
  Device* device = find_device(tensor.device().type());
  if (!device || !device->library) return nullptr;
  if (!device->launch) {
    if (const std::string failure = load_device_library(device->type); !failure.empty()) {
      TORCH_WARN_ONCE("intel_ext runs stock ops on ", device->type,
                      ", since its own kernels did not load: ", failure);
    }
  }
  return device->launch;
}

bool has_onednn_ops(const at::Tensor& tensor) {
  const auto key = c10::computeDispatchKey({}, {}, tensor.device());
  return std::ranges::all_of(
      std::array{"mkldnn::_linear_pointwise", "mkldnn::_convolution_pointwise"},
      [&](const char* name) {
        const auto op = c10::Dispatcher::singleton().findSchema({name, ""});
        return op && op->hasKernelForDispatchKey(key);
      });
}

}  // namespace

DeviceRoute device_route(c10::DeviceType type, at::ScalarType dtype, Capabilities has) {
  const Device* device = find_device(type);
  if (!device || !has_kernels(dtype)) return DeviceRoute::twin;
  if (device->library && has.kernels) return DeviceRoute::kernels;
  return device->uses_onednn && has.onednn_ops ? DeviceRoute::onednn : DeviceRoute::twin;
}

DeviceRoute device_route(const at::Tensor& tensor, at::ScalarType dtype) {
  const c10::DeviceType type = tensor.is_cpu() ? simulated_type.load() : tensor.device().type();
  const Device* device = find_device(type);
  if (!device) return DeviceRoute::twin;
  return device_route(
      type, dtype, {launch_for(tensor) != nullptr, device->uses_onednn && has_onednn_ops(tensor)});
}

bool is_on_device(const at::Tensor& tensor) {
  return tensor.defined() && (!tensor.is_cpu() || simulated_type != c10::kCPU);
}

bool has_device_kernels(const at::Tensor& t) {
  return is_on_device(t) && is_ordinary(t) &&
         device_route(t, t.scalar_type()) == DeviceRoute::kernels;
}

std::string load_device_library(c10::DeviceType type) {
  Device* device = find_device(type);
  if (!device || !device->library) return "there is none for this device";
  std::call_once(device->tried, [&] {
    Dl_info self = {};
    dladdr(reinterpret_cast<void*>(&load_device_library), &self);
    const std::string path = self.dli_fname;
    if (!dlopen((path.substr(0, path.rfind('/') + 1) + device->library).c_str(), RTLD_NOW))
      device->failure = dlerror();
  });
  return device->failure;
}

void add_device_kernels(c10::DeviceType type, cuda::Launch launch) {
  find_device(type)->launch = launch;
  register_layers_for(c10::computeDispatchKey({}, {}, c10::Device(type)));
}

void launch_on_device(const cuda::Work& work, const at::Tensor& where) {
  launch_for(where)(work, where.device().index());
}

cuda::Values values_of(const OptionalTensor& t) {
  return given(t) ? cuda::Values{const_cast<void*>(t->const_data_ptr()), dtype_of(*t)}
                  : cuda::Values{};
}

bool can_pack(int64_t columns, std::initializer_list<cuda::Values> all) {
  return columns % cuda::kPack == 0 && std::ranges::all_of(all, [](const cuda::Values& v) {
           return reinterpret_cast<uintptr_t>(v.data) %
                      (cuda::kPack * (v.dtype == cpu::Dtype::f32 ? 4 : 2)) ==
                  0;
         });
}

void simulate_device(c10::DeviceType type, cuda::Launch launch) {
  simulated_type = type;
  simulated_launch = launch;
  note_change();
}

}  // namespace intel_ext::ops
