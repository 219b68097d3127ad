// Tells the weight cache of each NumPy array and DLPack capsule that is made from a tensor.
//
// A storage's use count cannot tell those from a held `state_dict()`, which is harmless. So torch's
// three exporting functions are wrapped. That is done in their method tables, which every reference
// to them shares, however early it was imported.

#include <torch/csrc/Exceptions.h>

#include "python/bindings.h"
#include "runtime/weight_cache.h"

namespace intel_ext::python {
namespace {

enum Exporter { kNumpy, kDlpack, kVersionedDlpack };
PyCFunctionWithKeywords stock_exporters[3];

// An array's base is an alias that was made for it.
PyObject* to_numpy(PyObject* self, PyObject* args, PyObject* keywords) {
  HANDLE_TH_ERRORS
  auto array = py::reinterpret_steal<py::object>(stock_exporters[kNumpy](self, args, keywords));
  if (!array) return nullptr;
  const py::object base = py::getattr(array, "base", py::none());
  if (THPVariable_Check(base.ptr())) note_loan(THPVariable_Unpack(base.ptr()));
  return array.release().ptr();
  END_HANDLE_TH_ERRORS
}

// A capsule holds the very tensor that it is given, so it is given an alias.
template <Exporter kExporter>
PyObject* to_dlpack(PyObject* self, PyObject* args, PyObject* keywords) {
  HANDLE_TH_ERRORS
  py::list arguments(py::reinterpret_borrow<py::tuple>(args));
  if (!arguments.empty() && THPVariable_Check(arguments[0].ptr())) {
    const at::Tensor& tensor = THPVariable_Unpack(arguments[0].ptr());
    if (tensor.is_cpu() && !tensor.key_set().has(c10::DispatchKey::Python)) {
      const at::Tensor alias = tensor.tensor_data();
      note_loan(alias);
      arguments[0] = py::cast(alias);
    }
  }
  return stock_exporters[kExporter](self, py::tuple(arguments).ptr(), keywords);
  END_HANDLE_TH_ERRORS
}

void wrap(Exporter exporter, py::handle function, PyCFunctionWithKeywords wrapper) {
  PyObject* object = function.ptr();
  PyMethodDef* method = PyCFunction_Check(object)
                            ? reinterpret_cast<PyCFunctionObject*>(object)->m_ml
                        : Py_IS_TYPE(object, &PyMethodDescr_Type)
                            ? reinterpret_cast<PyMethodDescrObject*>(object)->d_method
                            : nullptr;
  TORCH_CHECK(method && method->ml_flags == (METH_VARARGS | METH_KEYWORDS), "torch's ",
              py::repr(function).cast<std::string>(), " has been replaced by another library");
  if (stock_exporters[exporter]) return;
  stock_exporters[exporter] = std::bit_cast<PyCFunctionWithKeywords>(method->ml_meth);
  method->ml_meth = std::bit_cast<PyCFunction>(wrapper);
}

}  // namespace

void bind_loans(py::module_& module) {
  const py::module_ torch = py::module_::import("torch._C");
  wrap(kNumpy, torch.attr("TensorBase").attr("numpy"), to_numpy);
  wrap(kDlpack, torch.attr("_to_dlpack"), to_dlpack<kDlpack>);
  wrap(kVersionedDlpack, torch.attr("_to_dlpack_versioned"), to_dlpack<kVersionedDlpack>);
  module.def("note_loan", note_loan);
}

}  // namespace intel_ext::python
