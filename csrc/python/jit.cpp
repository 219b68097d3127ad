// The TorchScript pass, for intel_ext/optimize/torchscript.py.

#include <pybind11/functional.h>

#include "jit/pass.h"
#include "python/bindings.h"

namespace intel_ext::python {

void bind_jit(py::module_& module) {
  // In Python an import must change no other model.
  set_jit_fusion(false);
  module.def("set_jit_fusion", set_jit_fusion);
  module.def("fuse_script", [](const torch::jit::Module& script, py::handle options) {
    const auto on = [&](const char* name) { return options.attr(name).cast<bool>(); };
    jit::fuse_module(script, {options.attr("dtype").cast<std::optional<at::ScalarType>>(),
                              on("epilogues"), on("conv_bn_folding"), on("linear_bn_folding"),
                              on("weights_prepack"), on("auto_kernel_selection"),
                              on("channels_last"), on("winograd"), on("aten_overrides")});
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
