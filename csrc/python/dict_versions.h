// Tells whether a dict has changed, without searching it. The GIL must be held.
#pragma once

#include <Python.h>

#include <cstdint>
#include <memory>
#include <unordered_map>

namespace intel_ext::python {

#if PY_VERSION_HEX < 0x030C0000

// No two states of any dicts have the same tag.
class DictVersion {
 public:
  explicit DictVersion(PyObject* dict) : tag_(tag_of(dict)) {}
  bool is_current(PyObject* dict) const { return tag_of(dict) == tag_; }

 private:
  static uint64_t tag_of(PyObject* dict) {
    return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
  }

  uint64_t tag_;
};

#else

// A watcher lowers the dict's flag at its next change, or its end.
class DictVersion {
 public:
  explicit DictVersion(PyObject* dict) : dict_(dict) {
    if (watcher() < 0 || !give_own_table(dict) || PyDict_Watch(watcher(), dict) != 0) {
      PyErr_Clear();
      return;
    }
    std::shared_ptr<bool>& flag = flags()[dict];
    if (!flag) flag = std::make_shared<bool>(true);
    is_unchanged_ = flag;
  }
  bool is_current(PyObject* dict) const { return dict == dict_ && is_unchanged_ && *is_unchanged_; }

 private:
  // While an object's attributes lie in the object itself, stores to them bypass its dict's
  // watchers. A key that is no string moves them out for good.
  static bool give_own_table(PyObject* dict) {
    const auto is_split = [&] {
      return reinterpret_cast<PyDictObject*>(dict)->ma_values != nullptr;
    };
    if (is_split() && PyDict_SetItem(dict, Py_None, Py_None) == 0) PyDict_DelItem(dict, Py_None);
    return !is_split();
  }

  // Never destroyed, since dicts end during shutdown too.
  static std::unordered_map<PyObject*, std::shared_ptr<bool> >& flags() {
    static auto& all = *new std::unordered_map<PyObject*, std::shared_ptr<bool> >;
    return all;
  }

  // An interpreter has few, and without one every call searches.
  static int watcher() {
    static const int id =
        PyDict_AddWatcher([](PyDict_WatchEvent, PyObject* dict, PyObject*, PyObject*) {
          if (auto entry = flags().extract(dict)) *entry.mapped() = false;
          return 0;
        });
    return id;
  }

  PyObject* dict_;
  std::shared_ptr<const bool> is_unchanged_;
};

#endif

}  // namespace intel_ext::python
