// The checks made on every call of a captured block. intel_ext/capture/guards.py writes them.

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "python/bindings.h"

namespace intel_ext::python {
namespace {

// Expectations other than "this very object". They live as long as the process.
struct Markers {
  PyObject* absent;
  PyObject* tensor;
  PyObject* empty;
  PyObject* not_empty;
  PyObject* number;
} markers;

bool matches(PyObject* value, PyObject* expected) {
  if (value == expected) return true;
  if (value == nullptr) return expected == markers.absent;
  if (expected == markers.tensor) return is_plain_tensor(value);
  if (expected == markers.empty || expected == markers.not_empty) {
    return PyDict_Check(value) && (PyDict_GET_SIZE(value) == 0) == (expected == markers.empty);
  }
  // Equal numbers and strings are often different objects.
  const bool simple =
      PyFloat_CheckExact(value) || PyLong_CheckExact(value) || PyUnicode_CheckExact(value);
  return simple && Py_TYPE(value) == Py_TYPE(expected) &&
         PyObject_RichCompareBool(value, expected, Py_EQ) == 1;
}

// `entries` is (key, expected, key, expected, ...).
bool entries_hold(PyObject* dict, PyObject* entries) {
  for (Py_ssize_t i = 0; i + 1 < PyTuple_GET_SIZE(entries); i += 2) {
    if (!matches(PyDict_GetItem(dict, PyTuple_GET_ITEM(entries, i)),
                 PyTuple_GET_ITEM(entries, i + 1))) {
      return false;
    }
  }
  return true;
}

// Whether `expected` is still a list's items, a dict's keys, a cell's value or a function's parts.
bool items_hold(PyObject* container, PyObject* expected) {
  if (PyFunction_Check(container)) {
    const auto is = [&](PyObject* part, int i) {
      return (part ? part : Py_None) == PyTuple_GET_ITEM(expected, i);
    };
    return is(PyFunction_GET_CODE(container), 0) && is(PyFunction_GET_DEFAULTS(container), 1) &&
           is(PyFunction_GET_KW_DEFAULTS(container), 2);
  }
  if (PyCell_Check(container)) return matches(PyCell_GET(container), PyTuple_GET_ITEM(expected, 0));
  const auto items = py::reinterpret_steal<py::object>(PySequence_Tuple(container));
  if (!items) throw py::error_already_set();
  if (PyTuple_GET_SIZE(items.ptr()) != PyTuple_GET_SIZE(expected)) return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(expected); ++i) {
    if (!matches(PyTuple_GET_ITEM(items.ptr(), i), PyTuple_GET_ITEM(expected, i))) return false;
  }
  return true;
}

// `groups` is (objects, dicts, classes, containers), each a tuple of flat records.
bool guards_hold(py::handle root, const py::tuple& groups) {
  const auto each = [&](size_t group, const auto& holds) {
    PyObject* records = PyTuple_GET_ITEM(groups.ptr(), group);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(records); ++i) {
      if (!holds(&PyTuple_GET_ITEM(PyTuple_GET_ITEM(records, i), 0))) return false;
    }
    return true;
  };
  const auto object = [&](PyObject** record) {  // (object or None for the root, type, entries)
    PyObject* owner = record[0] == Py_None ? root.ptr() : record[0];
    if (reinterpret_cast<PyObject*>(Py_TYPE(owner)) != record[1]) return false;
    const auto dict = py::reinterpret_steal<py::object>(PyObject_GenericGetDict(owner, nullptr));
    if (!dict) throw py::error_already_set();
    return entries_hold(dict.ptr(), record[2]);
  };
  const auto attribute = [](PyObject** record) {  // (class, name, expected)
    return matches(_PyType_Lookup(reinterpret_cast<PyTypeObject*>(record[0]), record[1]),
                   record[2]);
  };
  return each(0, object) && each(1, [](PyObject** r) { return entries_hold(r[0], r[1]); }) &&
         each(2, attribute) && each(3, [](PyObject** r) { return items_hold(r[0], r[1]); });
}

// Whether something is watching or transforming single ops, and so must see stock's.
bool ops_are_intercepted() {
  return c10::impl::TorchDispatchModeTLS::stack_len() > 0 ||
         c10::impl::tls_is_dispatch_key_included(
             c10::DispatchKey::FuncTorchDynamicLayerFrontMode) ||
         c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::PreDispatch);
}

// What a trace may assume of an argument, or null if it cannot be traced.
PyObject* kind_of(PyObject* value) {
  if (is_plain_tensor(value)) return markers.tensor;
  if (value == Py_None || PyBool_Check(value) || PyUnicode_CheckExact(value)) return value;
  return PyLong_CheckExact(value) || PyFloat_CheckExact(value) ? markers.number : nullptr;
}

// The kinds of the positional arguments, then a (name, kind) pair for each keyword.
py::object signature(const py::tuple& args, const py::dict& keywords) {
  py::tuple kinds(args.size() + keywords.size());
  size_t i = 0;
  for (const py::handle value : args) {
    PyObject* kind = kind_of(value.ptr());
    if (kind == nullptr) return py::none();
    kinds[i++] = py::handle(kind);
  }
  for (const auto [name, value] : keywords) {
    PyObject* kind = kind_of(value.ptr());
    if (kind == nullptr) return py::none();
    kinds[i++] = py::make_tuple(name, py::handle(kind));
  }
  return kinds;
}

}  // namespace

void bind_guards(py::module_& module) {
  const auto marker = [&](const char* name) {
    py::object value = py::module_::import("builtins").attr("object")();
    module.attr(name) = value;
    return value.release().ptr();
  };
  markers = {marker("ABSENT"), marker("TENSOR"), marker("EMPTY"), marker("NOT_EMPTY"),
             marker("NUMBER")};
  module.def("guards_hold", guards_hold);
  module.def("ops_are_intercepted", ops_are_intercepted);
  module.def("signature", signature);
  module.def("is_plain_tensor", [](py::handle value) { return is_plain_tensor(value.ptr()); });
}

}  // namespace intel_ext::python
