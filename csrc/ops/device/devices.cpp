#include "ops/device/devices.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <dlfcn.h>

#include <array>
#include <atomic>
#include <mutex>

#include "ops/device/layers.h"
#include "ops/host.h"
#include "ops/proofs.h"
#include "ops/route.h"

namespace intel_ext::ops {
namespace {

// A loaded library, and what it said of each GPU: one machine may have both old and new ones.
struct Kernels {
  const std::string& obstacle(c10::DeviceIndex index, c10::Device memory) {
    Verdict& verdict = verdicts[index];
    std::call_once(verdict.asked, [&] {
      verdict.obstacle = library.load()->obstacle(index);
      if (verdict.obstacle.empty()) verdict.obstacle = device_fault(*library, index, memory);
    });
    return verdict.obstacle;
  }

  struct Verdict {
    std::once_flag asked;
    std::string obstacle;
    std::atomic<bool> was_told;
  };
  std::atomic<const cuda::Library*> library = nullptr;
  std::array<Verdict, std::numeric_limits<c10::DeviceIndex>::max() + 1> verdicts = {};
};

struct Device {
  c10::DeviceType type;
  const char* library;  // of our kernels, which lies beside this one
  bool uses_onednn;

  Kernels kernels = {};
  std::once_flag tried = {};
  std::string failure = {};
};

// The one place that names devices. Any other runs the twins.
Device devices[] = {
    {c10::kCUDA, "libintel-ext-pt-cuda.so", false},
    {c10::kXPU, nullptr, true},
};

std::atomic<c10::Device> simulated{c10::Device(c10::kCPU)};
Kernels simulated_kernels;

Device* find_device(c10::DeviceType type) {
  Device* found = std::ranges::find(devices, type, &Device::type);
  return found == std::end(devices) ? nullptr : found;
}

// Where the work for a tensor on `device` goes.
struct Place {
  explicit Place(c10::Device given) : device(given.is_cpu() ? simulated.load() : given) {
    if (!device.has_index()) device = c10::Device(device.type(), 0);
    Device* kind = find_device(device.type());
    if (!kind || !kind->library) return;
    kernels = given.is_cpu() ? &simulated_kernels : &kind->kernels;
  }

  const std::string& obstacle() const {
    if (!kernels->library) load_device_library(device.type());
    return kernels->library ? kernels->obstacle(device.index(),
                                                kernels == &simulated_kernels ? c10::kCPU : device)
                            : find_device(device.type())->failure;
  }

  bool runs_kernels() const {
    if (!kernels) return false;
    const std::string& reason = obstacle();
    if (!reason.empty() && !kernels->verdicts[device.index()].was_told.exchange(true))
      TORCH_WARN("intel_ext runs stock ops on ", device,
                 ", since its own kernels cannot: ", reason);
    return reason.empty();
  }

  c10::Device device;
  Kernels* kernels = nullptr;  // if we have any for this kind of device
};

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
  const Place place(tensor.device());
  const Device* device = find_device(place.device.type());
  if (!device) return DeviceRoute::twin;
  return device_route(device->type, dtype,
                      {place.runs_kernels(), device->uses_onednn && has_onednn_ops(tensor)});
}

bool is_on_device(const at::Tensor& tensor) {
  return tensor.defined() && (!tensor.is_cpu() || !simulated.load().is_cpu());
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

std::string device_obstacle(c10::Device device) {
  const Place place(device);
  return place.kernels ? place.obstacle() : "";
}

void add_device_kernels(c10::DeviceType type, const cuda::Library& library) {
  find_device(type)->kernels.library = &library;
  register_layers_for(c10::computeDispatchKey({}, {}, c10::Device(type)));
}

void launch_on_device(const cuda::Work& work, const at::Tensor& where) {
  const Place place(where.device());
  place.kernels->library.load()->launch(work, place.device.index());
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

void simulate_device(c10::Device device, const cuda::Library& library) {
  simulated_kernels.library = &library;
  for (auto& verdict : simulated_kernels.verdicts) verdict.was_told = false;
  simulated = device;
  ++route_changes();
}

}  // namespace intel_ext::ops
