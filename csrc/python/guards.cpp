// The checks made on every call of a captured block. intel_ext/capture/guards.py writes them.

#include <ATen/SavedTensorHooks.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "cpu/runtime.h"
#include "python/dict_versions.h"
#include "python/markers.h"

namespace intel_ext::python {
namespace {

// The expectation of a plain tensor of this kind.
struct TensorKind {
  int64_t kind;
};

bool is_kind(PyObject* expected) { return Py_TYPE(expected) == markers.kind_class; }

bool matches(PyObject* value, PyObject* expected) {
  if (value == expected) return true;
  if (value == nullptr) return expected == markers.absent;
  if (expected == markers.tensor) return is_plain_tensor(value);
  if (is_kind(expected))
    return is_plain_tensor(value) && tensor_kind(value) == py::cast<TensorKind&>(expected).kind;
  if (expected == markers.empty || expected == markers.not_empty) {
    return PyDict_Check(value) && (PyDict_GET_SIZE(value) == 0) == (expected == markers.empty);
  }
  // Equal numbers and strings are often different objects.
  const bool simple =
      PyFloat_CheckExact(value) || PyLong_CheckExact(value) || PyUnicode_CheckExact(value);
  return simple && Py_TYPE(value) == Py_TYPE(expected) &&
         PyObject_RichCompareBool(value, expected, Py_EQ) == 1;
}

// `entries` is (key, expected, key, expected, ...). Calls `note` for each dict and each tensor that
// it looks into.
template <class Note>
bool entries_hold(PyObject* dict, PyObject* entries, const Note& note) {
  for (Py_ssize_t i = 0; i + 1 < PyTuple_GET_SIZE(entries); i += 2) {
    PyObject* value = PyDict_GetItem(dict, PyTuple_GET_ITEM(entries, i));
    PyObject* expected = PyTuple_GET_ITEM(entries, i + 1);
    if (!matches(value, expected)) return false;
    if (expected == markers.empty || expected == markers.not_empty || is_kind(expected))
      note(value);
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

// An object's first fields, and the place ahead of it where Python keeps its dict.
void prefetch_head(const void* object) {
  __builtin_prefetch(static_cast<const char*>(object) - 32);
  __builtin_prefetch(static_cast<const char*>(object) + 31);
}

// What the dicts were when the guards last held. A model's weights push its modules out of the
// cache on every call, so reading one line of each dict is several times faster than searching it.
struct Seen {
  struct Entry {
    // Borrowed: the guards own it, or else the dict of an earlier entry that has not changed.
    PyObject* object;
    PyTypeObject* type;  // if the dict is `object`'s; null if it is `object` itself
    DictVersion version;
    const void* dict;  // only to prefetch
  };

  bool is_unchanged(PyObject* root) const {
    if (entries.empty()) return false;  // nothing vouches for `tensors`
    constexpr size_t kAhead = 12;
    for (size_t i = 0; i < entries.size(); ++i) {
      if (i + kAhead < entries.size()) {
        prefetch_head(entries[i + kAhead].object);
        prefetch_head(entries[i + kAhead].dict);
      }
      const auto& [object, type, version, dict] = entries[i];
      PyObject* owner = object == Py_None ? root : object;
      if (type && Py_TYPE(owner) != type) return false;
      if (!version.is_current(type ? dict_of(owner).ptr() : owner)) return false;
    }
    // `.to()` changes a tensor, and no dict.
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (i + kAhead < tensors.size()) prefetch_head(tensors[i + kAhead].first);
      if (i + kAhead / 2 < tensors.size())
        cpu::prefetch_object(
            THPVariable_Unpack(tensors[i + kAhead / 2].first).unsafeGetTensorImpl());
      const auto [tensor, kind] = tensors[i];
      if (!is_plain_tensor(tensor) || tensor_kind(tensor) != kind) return false;
    }
    return true;
  }

  std::vector<Entry> entries;
  // Borrowed from those dicts, with their kinds.
  std::vector<std::pair<PyObject*, int64_t>> tensors;
};

// `groups` is (objects, dicts, classes, containers), each a tuple of flat records.
bool guards_hold(py::handle root, const py::tuple& groups, Seen& seen) {
  const auto each = [&](size_t group, const auto& holds) {
    PyObject* records = PyTuple_GET_ITEM(groups.ptr(), group);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(records); ++i) {
      if (!holds(&PyTuple_GET_ITEM(PyTuple_GET_ITEM(records, i), 0))) return false;
    }
    return true;
  };
  const auto attribute = [](PyObject** record) {  // (class, name, expected)
    return matches(_PyType_Lookup(reinterpret_cast<PyTypeObject*>(record[0]), record[1]),
                   record[2]);
  };
  if (!each(2, attribute)) return false;
  if (seen.is_unchanged(root.ptr())) {
    return each(3, [](PyObject** r) { return PyDict_CheckExact(r[0]) || items_hold(r[0], r[1]); });
  }

  seen.entries.clear();
  std::vector<Seen::Entry> entries;
  seen.tensors.clear();
  const auto note = [&](PyObject* found) {
    if (!PyDict_Check(found)) return void(seen.tensors.emplace_back(found, tensor_kind(found)));
    entries.push_back({found, nullptr, DictVersion(found), found});
  };
  const auto object = [&](PyObject** record) {  // (object or None for the root, type, entries)
    PyObject* owner = record[0] == Py_None ? root.ptr() : record[0];
    if (reinterpret_cast<PyObject*>(Py_TYPE(owner)) != record[1]) return false;
    const py::object dict = dict_of(owner);
    entries.push_back({record[0], Py_TYPE(owner), DictVersion(dict.ptr()), dict.ptr()});
    return entries_hold(dict.ptr(), record[2], note);
  };
  const auto dict = [&](PyObject** record) {
    note(record[0]);
    return entries_hold(record[0], record[1], note);
  };
  const auto container = [&](PyObject** record) {
    if (PyDict_CheckExact(record[0])) note(record[0]);
    return items_hold(record[0], record[1]);
  };
  if (!each(0, object) || !each(1, dict) || !each(3, container)) return false;
  seen.entries = std::move(entries);
  return true;
}

// Whether something is watching or transforming single ops, and so must see stock's.
bool ops_are_intercepted() {
  return c10::impl::TorchDispatchModeTLS::stack_len() > 0 ||
         c10::impl::tls_is_dispatch_key_included(
             c10::DispatchKey::FuncTorchDynamicLayerFrontMode) ||
         c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::PreDispatch);
}

}  // namespace

void bind_guards(py::module_& module) {
  const auto marker = [&](const char* name) {
    py::object value = py::module_::import("builtins").attr("object")();
    module.attr(name) = value;
    return value.release().ptr();
  };
  markers = {marker("ABSENT"), marker("TENSOR"), marker("EMPTY"), marker("NOT_EMPTY"),
             marker("NUMBER"), marker("PAIR"),   marker("OPENED")};
  auto kind_class =
      py::class_<TensorKind>(module, "TensorKind").def(py::init([](py::handle tensor) {
        TORCH_CHECK_TYPE(is_plain_tensor(tensor.ptr()), "expected a plain tensor");
        return TensorKind{tensor_kind(tensor.ptr())};
      }));
  markers.kind_class = reinterpret_cast<PyTypeObject*>(kind_class.ptr());
  py::class_<Seen>(module, "Seen").def(py::init<>());
  module.def("guards_hold", guards_hold);
  module.def("ops_are_intercepted", ops_are_intercepted);
  module.def("saved_tensors_are_hooked",
             [] { return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty(); });
  module.def("is_plain_tensor", [](py::handle value) { return is_plain_tensor(value.ptr()); });
}

}  // namespace intel_ext::python
