// Adding tokens to a cache of keys or values, for intel_ext/llm/cache.py.

#include <ATen/core/LegacyTypeDispatch.h>

#include <cstring>

#include "ops/host.h"
#include "python/layout_questions.h"

namespace intel_ext::python {
namespace {

// Into a dense `room`, from its token `first` on.
void copy_tokens(const at::Tensor& room, int64_t first, const at::Tensor& tokens) {
  const int64_t size = room.element_size(), bytes = room.size(3) * size;
  char* to = static_cast<char*>(room.mutable_data_ptr());
  const char* from = static_cast<const char*>(tokens.const_data_ptr());
  const auto sizes = tokens.sizes(), strides = tokens.strides();
  for (int64_t head = 0; head < sizes[0] * sizes[1]; ++head) {
    const int64_t start = head / sizes[1] * strides[0] + head % sizes[1] * strides[1];
    for (int64_t i = 0; i < sizes[2]; ++i)
      std::memcpy(to + (head * room.size(2) + first + i) * bytes,
                  from + (start + i * strides[2]) * size, bytes);
  }
}

// Writes `tokens` into `room` after its first `length`, and returns all of them. Returns nothing
// unless they are of its kind and it has room for them. No gradient may be needed.
ops::OptionalTensor append_tokens(const at::Tensor& room, int64_t length, py::handle object) {
  if (!is_plain_tensor(object.ptr())) return {};
  const at::Tensor& tokens = THPVariable_Unpack(object.ptr());
  if (tokens.dim() != 4 || tokens.scalar_type() != room.scalar_type() ||
      tokens.device() != room.device() || tokens.size(0) != room.size(0) ||
      tokens.size(1) != room.size(1) || tokens.size(3) != room.size(3) ||
      length + tokens.size(2) > room.size(2)) {
    return {};
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  if (ops::is_plain(room) && ops::is_plain(tokens) && room.is_contiguous() &&
      tokens.stride(3) == 1 && !is_tracing()) {
    copy_tokens(room, length, tokens);
  } else {
    room.narrow(2, length, tokens.size(2)).copy_(tokens);
  }
  return room.as_strided({room.size(0), room.size(1), length + tokens.size(2), room.size(3)},
                         room.strides());
}

}  // namespace

void bind_tokens(py::module_& module) { module.def("append_tokens", append_tokens); }

}  // namespace intel_ext::python
