// A call's arguments, taken apart into what a trace assumes of them and the values that it takes.
// intel_ext/capture/tracer/arguments.py puts them together again.

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>

#include "python/markers.h"

namespace intel_ext::python {
namespace {

// Of objects, lists and dicts in one call. Each is compared with all before it.
constexpr size_t kMostOpened = 1024;

bool is_instance(PyObject* value, py::handle classes) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(classes.ptr()); ++i) {
    auto* base = reinterpret_cast<PyTypeObject*>(PyTuple_GET_ITEM(classes.ptr(), i));
    if (PyType_IsSubtype(Py_TYPE(value), base)) return true;
  }
  return false;
}

// Null unless it is a tensor, a number or a constant.
PyObject* simple_kind(PyObject* value) {
  if (is_plain_tensor(value)) return markers.tensor;
  if (value == Py_None || PyBool_Check(value) || PyUnicode_CheckExact(value)) return value;
  return PyLong_CheckExact(value) || PyFloat_CheckExact(value) ? markers.number : nullptr;
}

// Writes an object as: its class, the count of its entries, and each one's key and kind. After the
// kind OPENED comes another object. What cannot be told has the kind ABSENT.
class Opener {
 public:
  Opener(py::list values, py::handle classes) : values_(std::move(values)), classes_(classes) {}

  // False if it cannot be traced.
  bool open(PyObject* object) {
    // A store through one name would not show through the other.
    if (seen_.size() == kMostOpened || std::ranges::count(seen_, object)) return false;
    seen_.push_back(object);
    parts.append(py::handle(reinterpret_cast<PyObject*>(Py_TYPE(object))));
    if (PyList_CheckExact(object)) {
      parts.append(PyList_GET_SIZE(object));
      for (Py_ssize_t i = 0; i < PyList_GET_SIZE(object); ++i) {
        if (!add(Py_None, PyList_GET_ITEM(object, i))) return false;
      }
      return true;
    }
    const py::object entries =
        PyDict_CheckExact(object) ? py::reinterpret_borrow<py::object>(object) : dict_of(object);
    if (PyDict_Check(object) && !have_same_tensors(object, entries.ptr())) return false;
    parts.append(PyDict_GET_SIZE(entries.ptr()));
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(entries.ptr(), &at, &key, &value);) {
      if (!(PyUnicode_CheckExact(key) || PyLong_CheckExact(key)) || !add(key, value)) return false;
    }
    return true;
  }

  py::list parts;

 private:
  // A record has each of its tensors twice: as an item, and as an attribute.
  static bool have_same_tensors(PyObject* items, PyObject* attributes) {
    for (const auto& [one, other] : {std::pair(items, attributes), {attributes, items}}) {
      PyObject *key, *value;
      for (Py_ssize_t at = 0; one != other && PyDict_Next(one, &at, &key, &value);) {
        if (value != Py_None && PyDict_GetItem(other, key) != value) return false;
      }
    }
    return true;
  }

  bool add(PyObject* key, PyObject* value) {
    PyObject* kind = simple_kind(value);
    if (!kind) {
      const bool is_constant =
          THPDtype_Check(value) || THPDevice_Check(value) || PyType_Check(value);
      const bool opens =
          PyList_CheckExact(value) || PyDict_CheckExact(value) || is_instance(value, classes_);
      kind = is_constant ? value : opens ? markers.opened : markers.absent;
    }
    parts.append(py::handle(key));
    parts.append(py::handle(kind));
    if (kind != value && kind != markers.absent) values_.append(py::handle(value));
    return kind != markers.opened || open(value);
  }

  py::list values_;
  py::handle classes_;
  c10::SmallVector<PyObject*, 128> seen_;
};

// Returns the signature, or None if the call cannot be traced, and the values.
//
// The signature has the kinds of the positional arguments, then a (name, kind) pair for each
// keyword. Instances of `classes` are opened: the signature then ends with (None, their parts), and
// the tensors, numbers and objects within them follow the arguments among the values.
py::tuple take_apart(const py::tuple& args, const py::dict& keywords, const py::tuple& classes) {
  py::list kinds, values;
  c10::SmallVector<PyObject*, 4> to_open;
  const auto add = [&](py::handle name, PyObject* value) {
    PyObject* kind = simple_kind(value);
    if (PyTuple_CheckExact(value) && PyTuple_GET_SIZE(value) == 2 &&
        is_plain_tensor(PyTuple_GET_ITEM(value, 0)) &&
        is_plain_tensor(PyTuple_GET_ITEM(value, 1))) {
      kind = markers.pair;
    } else if (!kind && is_instance(value, classes)) {
      kind = markers.opened;
      to_open.push_back(value);
    }
    if (!kind) return false;
    kinds.append(name ? py::handle(py::make_tuple(name, py::handle(kind))) : py::handle(kind));
    values.append(py::handle(value));
    return true;
  };
  bool fits = true;
  for (const py::handle value : args) fits = fits && add({}, value.ptr());
  for (const auto [name, value] : keywords) fits = fits && add(name, value.ptr());
  if (fits && !to_open.empty()) {
    Opener opener(values, classes);
    for (PyObject* object : to_open) fits = fits && opener.open(object);
    kinds.append(py::make_tuple(py::none(), py::tuple(opener.parts)));
  }
  return py::make_tuple(fits ? py::object(py::tuple(kinds)) : py::none(), py::tuple(values));
}

// Calls `visit` with each of a signature's values, and with both tensors of a pair.
template <class Visit>
void each_value(const py::tuple& values, const Visit& visit) {
  for (const py::handle value : values) {
    if (!PyTuple_CheckExact(value.ptr())) {
      visit(value.ptr());
    } else {
      for (int i : {0, 1}) visit(PyTuple_GET_ITEM(value.ptr(), i));
    }
  }
}

// All that the kinds of a block's values follow from, besides the model.
py::bytes kinds_of(const py::tuple& values) {
  c10::SmallVector<int64_t, 16> kinds = {
      static_cast<int64_t>(c10::get_default_dtype_as_scalartype()),
      at::impl::PythonTorchFunctionTLS::stack_len()};
  for (const c10::DeviceType type : {at::kCPU, at::kCUDA, at::kXPU, at::kMPS}) {
    const bool is_on = at::autocast::is_autocast_enabled(type);
    kinds.push_back(is_on ? static_cast<int64_t>(at::autocast::get_autocast_dtype(type)) : -1);
  }
  each_value(values, [&](PyObject* value) {
    kinds.push_back(is_plain_tensor(value) ? tensor_kind(value) : PyFloat_CheckExact(value));
  });
  return {reinterpret_cast<const char*>(kinds.data()), kinds.size_in_bytes()};
}

// A hash of the tensors' sizes and of the numbers.
size_t shapes_of(const py::tuple& values) {
  size_t hash = 0;
  const auto mix = [&](size_t fact) { hash = (hash ^ hash >> 29 ^ fact) * 0x9e3779b97f4a7c15 + 1; };
  each_value(values, [&](PyObject* value) {
    if (is_plain_tensor(value)) {
      for (const int64_t size : THPVariable_Unpack(value).sizes()) mix(size);
    }
    mix(simple_kind(value) == markers.number ? PyObject_Hash(value) : -1);
  });
  return hash;
}

}  // namespace

void bind_arguments(py::module_& module) {
  module.def("take_apart", take_apart);
  module.def("kinds_of", kinds_of);
  module.def("shapes_of", shapes_of);
}

}  // namespace intel_ext::python
