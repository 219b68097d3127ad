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
    if (watcher() < 0 || PyDict_Watch(watcher(), dict) != 0) {
      PyErr_Clear();
      return;
    }
    std::shared_ptr<bool>& flag = flags()[dict];
    if (!flag) flag = std::make_shared<bool>(true);
    is_unchanged_ = flag;
  }
  bool is_current(PyObject* dict) const { return dict == dict_ && is_unchanged_ && *is_unchanged_; }

 private:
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
