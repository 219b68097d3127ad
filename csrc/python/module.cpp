// The private module intel_ext._C.

#include "cpu/isa.h"
#include "cpu/quantized.h"
#include "cpu/table.h"
#include "ops/activations.h"
#include "ops/amx.h"
#include "ops/device/devices.h"
#include "ops/onednn.h"
#include "ops/proofs.h"
#include "ops/route.h"
#include "overrides/overrides.h"
#include "python/bindings.h"
#include "runtime/cores.h"
#include "runtime/memory.h"
#include "runtime/threads.h"
#include "runtime/weight_cache.h"

namespace intel_ext::python {
namespace {

void force_route(const std::optional<std::string>& name) {
  if (!name) return ops::force_route({});
  TORCH_CHECK_VALUE(name == "intel_ext" || name == "int16" || name == "tile" || name == "onednn" ||
                        name == "stock",
                    "no route ", *name);
  ops::force_route(name == "onednn"  ? ops::Route::onednn
                   : name == "stock" ? ops::Route::stock
                                     : ops::Route::ours,
                   name == "int16", name == "tile");
}

// For tests: until a target is selected, LayerNorm leaves out its bias.
void spoil_kernel() {
  static cpu::Target target;
  static cpu::Kernels kernels;
  static decltype(kernels.layer_norm) sound;
  kernels = *(target = cpu::active_target()).kernels;
  sound = std::exchange(
      kernels.layer_norm,
      [](const cpu::LayerNorm& norm, const cpu::Addends& addends, const cpu::Threads& threads) {
        cpu::LayerNorm spoiled = norm;
        spoiled.bias = nullptr;
        sound(spoiled, addends, threads);
      });
  target.kernels = &kernels;
  cpu::use_target(target);
}

std::optional<const char*> take_last_method() {
  switch (std::exchange(ops::last_method(), cpu::Method::none)) {
    case cpu::Method::direct: return "direct";
    case cpu::Method::winograd: return "winograd";
    case cpu::Method::int16: return "int16";
    case cpu::Method::int16_winograd: return "int16 winograd";
    default: return {};
  }
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  bind_program(module);
  bind_fused_call(module);
  bind_guards(module);
  bind_arguments(module);
  bind_sampling(module);
  bind_huge_pages(module);
  bind_jit(module);
  bind_layout_questions(module);
  bind_tokens(module);
  bind_updates(module);
  bind_loans(module);
  bind_storages(module);

#if defined(__clang__)
  module.attr("COMPILER") = "Clang " __clang_version__;
#else
  module.attr("COMPILER") = "GCC " __VERSION__;
#endif
  module.def("targets", [] {
    py::dict supported;
    for (const cpu::Target& target : cpu::targets()) supported[target.name] = target.supported;
    return supported;
  });
  module.def("active_target", [] { return cpu::active_target().name; });
  module.def("select_target", cpu::select_target);
  module.def("has_vnni", cpu::has_vnni);
  module.def("has_amx", ops::has_amx);
  module.def("take_failed_proofs", ops::take_failed_proofs);
  module.def("spoil_kernel", spoil_kernel);
  module.def("spoil_library_tile", ops::spoil_library_tile);
  module.def("cpu_quota", cpu_quota);
  module.def("stock_is_native", ops::onednn::computes_natively);
  module.def("allow_tf32", ops::allow_tf32);
  module.def("force_route", force_route);
  module.def("take_last_method", take_last_method);
  module.def("simulate_cores", simulate_cores);
  module.def("integer_rate", [] { return cpu::active_target().kernels->integer_rate(); });
  module.def("activations", [] {
    std::vector<std::string_view> names;
    for (const ops::Activation& activation : ops::activations()) names.push_back(activation.name);
    return names;
  });

  module.def("has_device_kernels", ops::has_device_kernels);
  module.def("device_obstacle", ops::device_obstacle);
  module.def("load_device_library",
             [](c10::Device device) { return ops::load_device_library(device.type()); });
  module.def("simulate_device",
             [](c10::Device device) { ops::simulate_device(device, cuda::kSimulation); });

  module.def("packs_linear_weight", ops::packs_linear_weight);
  module.def("can_be_watched", can_be_watched);
  module.def("kept_bytes", kept_bytes);
  module.def("trim_result_memory", trim_result_memory);
  py::class_<PoolLease>(module, "PoolLease").def(py::init<>());
  module.def("set_overrides", overrides::set_live);
  module.def("set_process_overrides", overrides::set_live_in_process);
  module.def("overrides_are_live", [] { return overrides::is_live(overrides::kStockOps); });
  module.def("cover_torchvision", overrides::cover_torchvision);
  module.def("drop_kept_copies", drop_kept_copies);
}

}  // namespace intel_ext::python
