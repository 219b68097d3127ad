// How guards and signatures speak of a value, other than as "this very object".
#pragma once

#include "python/bindings.h"

namespace intel_ext::python {

// They live as long as the process.
inline struct Markers {
  PyObject* absent;
  PyObject* tensor;
  PyObject* empty;
  PyObject* not_empty;
  PyObject* number;
  PyObject* pair;
  PyObject* opened;
  PyTypeObject* kind_class = nullptr;
} markers;

// A plain tensor's dtype, device, rank and class, as one number.
inline int64_t tensor_kind(PyObject* object) {
  const at::Tensor& t = THPVariable_Unpack(object);
  const bool is_parameter = reinterpret_cast<PyObject*>(Py_TYPE(object)) == ParameterClass;
  return int64_t{t.dim()} << 32 | int64_t{uint8_t(t.device().index())} << 24 |
         static_cast<int64_t>(t.device().type()) << 16 |
         static_cast<int64_t>(t.scalar_type()) << 1 | is_parameter;
}

}  // namespace intel_ext::python
