// The parts of the private module intel_ext._C.
#pragma once

#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

namespace intel_ext::python {

namespace py = pybind11;

// A Tensor or Parameter, of no subclass, whose elements simply lie in its storage.
inline bool is_plain_tensor(PyObject* object) {
  if (!THPVariable_CheckExact(object)) return false;
  const at::Tensor& tensor = THPVariable_Unpack(object);
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized();
}

inline py::object dict_of(PyObject* object) {
  auto dict = py::reinterpret_steal<py::object>(PyObject_GenericGetDict(object, nullptr));
  if (!dict) throw py::error_already_set();
  return dict;
}

void bind_arguments(py::module_& module);
void bind_sampling(py::module_& module);
void bind_huge_pages(py::module_& module);
void bind_fused_call(py::module_& module);
void bind_guards(py::module_& module);
void bind_program(py::module_& module);
void bind_layout_questions(py::module_& module);
void bind_tokens(py::module_& module);
void bind_jit(py::module_& module);
void bind_updates(py::module_& module);
void bind_loans(py::module_& module);
void bind_storages(py::module_& module);

}  // namespace intel_ext::python
