// The recordings of one plan, and the choice between replaying, recording and just calling it.

#include <ATen/autocast_mode.h>

#include <chrono>
#include "ops/as_written.h"

#include "ops/host.h"
#include "python/bindings.h"
#include "replay/recorder.h"

namespace intel_ext::python {
namespace {

constexpr size_t kMostShapes = 8;
// Waiting for the GIL may take 5 ms, if another thread is busy.
constexpr auto kBetweenSignals = std::chrono::milliseconds(50);

using Facts = std::vector<int64_t>;

// Appends what the ops' choices depend on. Returns false for anything but a plain CPU tensor.
bool describe(PyObject* object, bool with_address, Facts& facts) {
  if (!is_plain_tensor(object)) return false;
  const at::Tensor& t = THPVariable_Unpack(object);
  if (!t.is_cpu() || !t.has_storage()) return false;
  if (t.unsafeGetTensorImpl()->autograd_meta() && t._fw_grad(0).defined()) return false;
  facts.insert(facts.end(),
               {static_cast<int64_t>(t.key_set().raw_repr()), static_cast<int64_t>(t.scalar_type()),
                t.requires_grad(), with_address, t.dim()});
  facts.insert(facts.end(), t.sizes().begin(), t.sizes().end());
  facts.insert(facts.end(), t.strides().begin(), t.strides().end());
  if (!with_address) return ops::is_within_storage(t);
  facts.insert(facts.end(), {reinterpret_cast<int64_t>(t.storage().data()),
                             static_cast<int64_t>(t.storage().nbytes()), t.storage_offset(),
                             t.is_inference() ? 0 : t._version()});
  return true;
}

// torch.compile passes the model's parameters as inputs.
bool is_parameter(py::handle object) {
  return reinterpret_cast<PyObject*>(Py_TYPE(object.ptr())) == ParameterClass;
}

bool describe_all(const py::tuple& tensors, bool with_address, Facts& facts) {
  facts.reserve(facts.size() + 12 * tensors.size());
  return std::all_of(tensors.begin(), tensors.end(), [&](py::handle tensor) {
    return describe(tensor.ptr(), with_address || is_parameter(tensor), facts);
  });
}

// Those that are parameters, or those that are not; by default all.
replay::Tensors unpack(const py::tuple& objects, std::optional<bool> parameters = {}) {
  replay::Tensors tensors;
  for (const py::handle object : objects) {
    if (!object.is_none() && parameters != !is_parameter(object))
      tensors.push_back(THPVariable_Unpack(object.ptr()));
  }
  return tensors;
}

// Other threads may use and change the entries whenever the GIL is released.
class Replays {
 public:
  // `function(state, *inputs)` is the plan's, and `stored(state)` gives the tensors that it reads.
  py::object call(py::handle function, py::handle stored, py::handle state,
                  const py::args& inputs) {
    const bool autocast = at::autocast::is_autocast_enabled(at::kCPU);
    Facts call = {reinterpret_cast<int64_t>(&ops::kernels()),
                  autocast ? static_cast<int64_t>(at::autocast::get_autocast_dtype(at::kCPU)) : -1,
                  ops::autocast_is_turned_off(at::kCPU)};
    if (!replay::Recorder::may_skip_ops() || !describe_all(inputs, false, call))
      return function(state, *inputs);
    const auto found = std::ranges::find(
        entries_, call, [](const auto& entry) -> const Facts& { return entry->call; });
    if (found == entries_.end()) {
      // A shape is recorded once it has come twice.
      if (entries_.size() == kMostShapes) entries_.pop_back();
      entries_.insert(entries_.begin(), std::make_shared<Entry>(Entry{std::move(call)}));
      return function(state, *inputs);
    }
    std::rotate(entries_.begin(), found, found + 1);
    const std::shared_ptr<Entry> entry = entries_.front();
    if (entry->hopeless_at == ops::changes()) return function(state, *inputs);

    const py::tuple tensors = stored(state);
    Facts model;
    if (!describe_all(tensors, true, model)) return function(state, *inputs);
    if (!entry->recording || !entry->recording->is_current() || entry->model != model) {
      replay::Tensors fixed = unpack(tensors);
      fixed.append(unpack(inputs, true));
      replay::Recorder recorder(unpack(inputs, false), fixed);
      py::object result = function(state, *inputs);
      remember(*entry, recorder, result, std::move(model));
      return result;
    }
    py::object result = replay(*entry, unpack(inputs, false));
    return result ? result : function(state, *inputs);
  }

  int64_t replayed = 0;

 private:
  struct Entry {
    Facts call;
    Facts model = {};
    std::shared_ptr<replay::Recording> recording = {};
    std::optional<std::vector<bool>> is_none = {};  // of each item, if the result is a tuple
    std::optional<uint64_t> hopeless_at = {};       // until the next of `ops::changes`
  };

  static void remember(Entry& entry, replay::Recorder& recorder, py::handle result, Facts model) {
    const bool is_tuple = PyTuple_CheckExact(result.ptr());
    const py::tuple items = is_tuple ? result.cast<py::tuple>() : py::tuple(py::make_tuple(result));
    std::vector<bool> is_none;
    bool plain = true;
    for (const py::handle item : items) {
      is_none.push_back(item.is_none());
      plain &= (is_tuple && item.is_none()) || is_plain_tensor(item.ptr());
    }
    entry.recording = plain ? recorder.finish(unpack(items)) : nullptr;
    entry.model = std::move(model);
    entry.is_none = is_tuple ? std::optional(is_none) : std::nullopt;
    if (!entry.recording && !recorder.was_unusual()) entry.hopeless_at = ops::changes();
  }

  py::object replay(const Entry& entry, const replay::Tensors& inputs) {
    const auto recording = entry.recording;
    const auto is_none = entry.is_none;
    std::optional<replay::Tensors> outputs;
    {
      const py::gil_scoped_release release;
      auto served = std::chrono::steady_clock::now();
      outputs = recording->replay(inputs, [&] {
        if (std::chrono::steady_clock::now() - served < kBetweenSignals) return;
        const py::gil_scoped_acquire acquire;
        if (PyErr_CheckSignals() != 0) throw py::error_already_set();
        served = std::chrono::steady_clock::now();
      });
    }
    if (!outputs) return {};
    ++replayed;
    if (!is_none) return py::cast(outputs->front());
    py::tuple result(is_none->size());
    auto output = outputs->begin();
    for (size_t i = 0; i < is_none->size(); ++i)
      result[i] = (*is_none)[i] ? py::object(py::none()) : py::cast(*output++);
    return result;
  }

  std::vector<std::shared_ptr<Entry>> entries_;  // latest first
};

}  // namespace

void bind_replays(py::module_& module) {
  py::class_<Replays>(module, "Replays")
      .def(py::init<>())
      .def("call", &Replays::call)
      .def_readonly("replayed", &Replays::replayed);
}

}  // namespace intel_ext::python
