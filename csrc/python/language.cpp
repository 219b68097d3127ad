// The steps of decoding that would otherwise take several calls from Python each.

#include "overrides/language.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "overrides/overrides.h"
#include "python/bindings.h"

namespace intel_ext::python {
namespace {

template <class... Handles>
bool are_plain(Handles... handles) {
  return (is_plain_tensor(handles.ptr()) && ...);
}

const at::Tensor& tensor_of(py::handle handle) { return THPVariable_Unpack(handle.ptr()); }

ops::OptionalTensor rms_norm(py::handle input, py::handle weight, py::handle epsilon) {
  if (!are_plain(input, weight) || !PyFloat_CheckExact(epsilon.ptr())) return {};
  const at::Tensor x = tensor_of(input), factors = tensor_of(weight);
  const double least = PyFloat_AS_DOUBLE(epsilon.ptr());
  const py::gil_scoped_release release;
  return overrides::rms_norm(x, factors, least);
}

ops::OptionalTensor rotary(py::handle input, py::handle cosines, py::handle sines) {
  if (!are_plain(input, cosines, sines)) return {};
  const at::Tensor x = tensor_of(input), c = tensor_of(cosines), s = tensor_of(sines);
  const py::gil_scoped_release release;
  return overrides::rotary(x, c, s);
}

ops::OptionalTensor attend(py::handle query, py::handle key, py::handle value, bool causal,
                           py::handle scale) {
  if (!are_plain(query, key, value) || !PyFloat_CheckExact(scale.ptr())) return {};
  const at::Tensor q = tensor_of(query), k = tensor_of(key), v = tensor_of(value);
  const double factor = PyFloat_AS_DOUBLE(scale.ptr());
  const py::gil_scoped_release release;
  return overrides::attend(q, k, v, causal, factor);
}

// Writes `tokens` into `room` after its first `length`, and returns all of them. Returns nothing
// unless they are of its kind and it has room for them.
ops::OptionalTensor append_tokens(const at::Tensor& room, int64_t length, py::handle object) {
  if (!are_plain(object)) return {};
  const at::Tensor& tokens = tensor_of(object);
  if (tokens.dim() != 4 || tokens.scalar_type() != room.scalar_type() ||
      tokens.device() != room.device() || tokens.size(0) != room.size(0) ||
      tokens.size(1) != room.size(1) || tokens.size(3) != room.size(3) ||
      length + tokens.size(2) > room.size(2)) {
    return {};
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  if (!overrides::copy_tokens(room, length, tokens))
    room.narrow(2, length, tokens.size(2)).copy_(tokens);
  return room.as_strided({room.size(0), room.size(1), length + tokens.size(2), room.size(3)},
                         room.strides());
}

}  // namespace

void bind_language(py::module_& module) {
  module.def("rms_norm", rms_norm);
  module.def("rotary", rotary);
  module.def("attend", attend);
  module.def("append_tokens", append_tokens);
  module.def("overrides_are_live", [] { return overrides::is_live(overrides::kStockOps); });
}

}  // namespace intel_ext::python
