// The TorchScript pass, for intel_ext/optimize/torchscript.py.

#include <pybind11/functional.h>

#include "jit/pass.h"
#include "python/bindings.h"

namespace intel_ext::python {
namespace {

// By their names in fusion/options.py.
constexpr std::pair<const char*, bool jit::Options::*> kSwitches[] = {
    {"epilogues", &jit::Options::epilogues},
    {"conv_bn_folding", &jit::Options::conv_bn_folding},
    {"linear_bn_folding", &jit::Options::linear_bn_folding},
    {"weights_prepack", &jit::Options::weights_prepack},
    {"auto_kernel_selection", &jit::Options::auto_kernel_selection},
    {"channels_last", &jit::Options::channels_last},
    {"winograd", &jit::Options::winograd},
    {"aten_overrides", &jit::Options::aten_overrides}};

}  // namespace

void bind_jit(py::module_& module) {
  // In Python an import must change no other model.
  set_jit_fusion(false);
  module.def("set_jit_fusion", set_jit_fusion);
  module.def("fuse_script", [](const torch::jit::Module& script, py::handle given) {
    jit::Options options{given.attr("dtype").cast<std::optional<at::ScalarType>>()};
    for (const auto& [name, member] : kSwitches) options.*member = given.attr(name).cast<bool>();
    jit::fuse_module(script, options);
  });
  module.def("script_options", [](const torch::jit::Module& script) {
    py::dict found;
    if (const std::optional<jit::Options> options = jit::options_of(script)) {
      found["dtype"] = options->dtype;
      for (const auto& [name, member] : kSwitches) found[name] = (*options).*member;
    }
    return found;
  });
  module.def("unfuse_script", jit::unfuse_module);
  module.def("copy_script", jit::copy_module);
  module.def("stock_script", jit::stock_twin);
  module.def("explain_script", [](const torch::jit::Module& script) {
    const Report report = explain(script);
    py::list fused, left;
    for (const auto& [name, steps, dtype] : report.fused)
      fused.append(py::make_tuple(name, steps, dtype));
    for (const auto& [name, op, reason] : report.left)
      left.append(py::make_tuple(name, op, reason));
    return py::make_tuple(fused, left);
  });
}

}  // namespace intel_ext::python
