// What Python needs of storages, and cannot do by itself.

#include <ATen/MapAllocator.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>

#include <unordered_map>

#include "python/bindings.h"
#include "runtime/weight_cache.h"

namespace intel_ext::python {
namespace {

// safetensors and `torch.load(mmap=True)` map a file privately, and slice that storage.
bool lies_in_private_file(const at::Tensor& tensor) {
  static const c10::DeleterFnPtr of_slices = [] {
    const py::object slice =
        py::module_::import("torch").attr("UntypedStorage")(1)[py::slice(0, 1, 1)];
    return slice.cast<c10::Storage>().data_ptr().get_deleter();
  }();
  const auto* whole = tensor.storage().data_ptr().cast_context<c10::StorageImpl>(of_slices);
  const at::MapAllocator* file = whole ? at::MapAllocator::fromDataPtr(whole->data_ptr()) : nullptr;
  return file && !(file->flags() & (at::ALLOCATOR_MAPPED_SHARED | at::ALLOCATOR_MAPPED_SHAREDMEM));
}

// The storage stays the same object, so every view of it follows.
void move_into_own_memory(const at::Tensor& tensor) {
  if (is_on_loan(tensor)) return;
  const c10::Storage& storage = tensor.storage();
  c10::DataPtr own = c10::GetDefaultCPUAllocator()->allocate(storage.nbytes());
  std::memcpy(own.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr(std::move(own));
}

// While one is open, it calls `before_write(index)` ahead of the first op on this thread that
// declares a write to the storage of `tensors[index]`.
class WriteWatch {
 public:
  WriteWatch(const std::vector<at::Tensor>& tensors, py::object before_write)
      : before_write_(std::move(before_write)), outer_(std::exchange(innermost, this)) {
    for (size_t i = 0; i < tensors.size(); ++i)
      indices_.emplace(tensors[i].storage().unsafeGetStorageImpl(), i);
    callback_ = at::addThreadLocalCallback(
        at::RecordFunctionCallback(see_op).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  }

  void close() {
    at::removeCallback(callback_);
    innermost = outer_;
  }

 private:
  static std::unique_ptr<at::ObserverContext> see_op(const at::RecordFunction& op) {
    const auto inputs = op.inputs();
    for (size_t i = 0; innermost && i < inputs.size(); ++i) {
      if (inputs[i].isTensor()) innermost->see_argument(op, i, inputs[i].toTensor());
      if (!inputs[i].isTensorList()) continue;
      for (const at::Tensor& item : inputs[i].toTensorVector())
        innermost->see_argument(op, i, item);
    }
    return nullptr;
  }

  void see_argument(const at::RecordFunction& op, size_t place, const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.has_storage()) return;
    const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
    if (!indices_.contains(storage)) return;
    const auto schema = op.operator_schema();
    if (!schema || !schema->is_mutable({c10::SchemaArgType::input, place})) return;
    const py::gil_scoped_acquire acquire;
    while (const auto entry = indices_.extract(storage)) before_write_(entry.mapped());
  }

  static inline thread_local WriteWatch* innermost = nullptr;

  std::unordered_multimap<const c10::StorageImpl*, size_t> indices_;
  py::object before_write_;
  WriteWatch* outer_;
  at::CallbackHandle callback_;
};

}  // namespace

void bind_storages(py::module_& module) {
  module.def("lies_in_private_file", lies_in_private_file);
  module.def("move_into_own_memory", move_into_own_memory);
  // Unlike `data_ptr`, it does not count as a write.
  module.def("address_of",
             [](const at::Tensor& t) { return reinterpret_cast<uintptr_t>(t.const_data_ptr()); });
  py::class_<WriteWatch>(module, "WriteWatch")
      .def(py::init<const std::vector<at::Tensor>&, py::object>())
      .def("close", &WriteWatch::close);
}

}  // namespace intel_ext::python
