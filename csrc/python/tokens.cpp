// Adding tokens to a cache of keys or values, for intel_ext/ops/tokens.py.
//
// Tokens are [batch, head, token, feature], and lie in a *room*: a dense tensor with space for more
// of them. Writing into that space changes no view that exists, so a program may do it and still
// decline afterwards.

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <cstring>

#include "ops/host.h"
#include "program/graph.h"
#include "python/layout_questions.h"

namespace intel_ext::python {
namespace {

// What the tokens that are held may be used for: `Use` in intel_ext/ops/tokens.py.
enum Use : int64_t { kRead, kUnread, kInRoom };

// Room for this many more tokens, or half as many again, makes copying rare and wastes little.
constexpr int64_t kLeastSpare = 64;

bool is_locked(const at::Tensor& t) {
  return t.is_inference() && !c10::InferenceMode::is_enabled();
}

// How many more tokens fit behind those of `held`.
int64_t spare_tokens(const at::Tensor& held) {
  const auto sizes = held.sizes(), strides = held.strides();
  const bool is_room =
      strides[3] == 1 && strides[2] == sizes[3] && strides[0] == sizes[1] * strides[1] &&
      sizes[0] * strides[0] * held.element_size() == int64_t(held.storage().nbytes());
  return is_room && !is_locked(held) ? (strides[1] - held.storage_offset()) / sizes[3] - sizes[2]
                                     : 0;
}

// The same memory with another count of tokens. Autograd knows of no base.
at::Tensor with_length(const at::Tensor& tokens, int64_t length) {
  const at::AutoDispatchBelowADInplaceOrView below;
  return tokens.as_strided({tokens.size(0), tokens.size(1), length, tokens.size(3)},
                           tokens.strides());
}

// Into a view of a room, from its token `first` on. The `cleared` tokens after them become zeros.
void write_tokens(const at::Tensor& room, int64_t first, const at::Tensor& tokens, int64_t cleared,
                  ops::Emitter& emit) {
  const int64_t count = tokens.size(2), size = room.element_size();
  if (!room.is_cpu()) {
    const at::Tensor all = with_length(room, first + count + cleared);
    all.narrow(2, first, count).copy_(tokens);
    all.narrow(2, first + count, cleared).zero_();
    return;
  }
  const int64_t bytes = room.size(3) * size, heads = room.size(1),
                room_bytes = room.stride(1) * size;
  char* const to = static_cast<char*>(room.mutable_data_ptr()) + first * bytes;
  const char* const from = static_cast<const char*>(tokens.const_data_ptr());
  const std::array strides = {tokens.stride(0) * size, tokens.stride(1) * size,
                              tokens.stride(2) * size};
  emit.launch([=, all_heads = room.size(0) * heads] {
    for (int64_t head = 0; head < all_heads; ++head) {
      const char* start = from + head / heads * strides[0] + head % heads * strides[1];
      for (int64_t i = 0; i < count; ++i)
        std::memcpy(to + head * room_bytes + i * bytes, start + i * strides[2], bytes);
      std::memset(to + head * room_bytes + count * bytes, 0, cleared * bytes);
    }
  });
}

// `cat((held, added), -2)`, or nothing for operands that are better left to that.
ops::OptionalTensor append_tokens(ops::Emitter& emit, const at::Tensor& held,
                                  const at::Tensor& added, int64_t use) {
  const auto fits = [&](const at::Tensor& t) {
    return ops::is_ordinary(t) && t.dim() == 4 && t.stride(3) == 1 &&
           t.device() == added.device() && t.size(0) == added.size(0) &&
           t.size(1) == added.size(1) && t.size(3) == added.size(3) && ops::is_within_storage(t) &&
           t.scalar_type() == added.scalar_type();
  };
  const bool is_first = held.sizes() == at::IntArrayRef{0} && held.dtype() == added.dtype();
  if (use == kRead || !fits(added) || !(is_first || fits(held)) || is_tracing() ||
      (c10::GradMode::is_enabled() && (held.requires_grad() || added.requires_grad()))) {
    return {};
  }
  INTEL_EXT_RECORD("append_tokens");
  const int64_t length = is_first ? 0 : held.size(2), end = length + added.size(2);
  if (use == kInRoom && !is_first && added.size(2) <= spare_tokens(held)) {
    write_tokens(held, length, added, 0, emit);
    return with_length(held, end);
  }
  // Views of it reach attention functions and hooks, so the spare part is cleared.
  const int64_t spare = std::max(kLeastSpare, end / 2);
  const at::Tensor room =
      at::empty({added.size(0), added.size(1), end + spare, added.size(3)}, added.options());
  if (!is_first) write_tokens(room, 0, held, 0, emit);
  write_tokens(room, length, added, spare, emit);
  return with_length(room, end);
}

// Whether nothing but this entry of `state` can see its tensor's memory.
bool is_only_holder(const py::dict& state, const py::str& key) {
  PyObject* object = PyDict_GetItem(state.ptr(), key.ptr());
  if (!object || Py_REFCNT(object) != 1 || !is_plain_tensor(object)) return false;
  const at::Tensor& t = THPVariable_Unpack(object);
  return t.use_count() == 1 && t.storage().use_count() == 1 && !t.requires_grad() && !is_locked(t);
}

// Gives each row of the batch the tokens that row `sources[row]` had, and copies only those that
// move. Returns false, and does nothing, unless each of `rooms` has those rows on the CPU.
bool reorder_tokens(const std::vector<at::Tensor>& rooms, const std::vector<int64_t>& sources) {
  const std::span from(sources);
  const auto fits = [&](const at::Tensor& t) {
    return ops::is_plain(t) && t.dim() == 4 && t.size(0) == std::ssize(from) && t.stride(3) == 1 &&
           t.stride(2) == t.size(3) && ops::is_within_storage(t);
  };
  if (from.empty() || !std::ranges::all_of(rooms, fits) || std::ranges::min(from) < 0 ||
      std::ranges::max(from) >= std::ssize(from)) {
    return false;
  }
  std::vector<char> saved;  // one head of each row that is both read and overwritten
  for (const at::Tensor& room : rooms) {
    const int64_t size = room.element_size(), bytes = room.size(2) * room.size(3) * size;
    saved.resize(from.size() * bytes);
    for (int64_t head = 0; head < room.size(1); ++head) {
      char* const first =
          static_cast<char*>(room.mutable_data_ptr()) + head * room.stride(1) * size;
      const auto row = [&](int64_t i) { return first + i * room.stride(0) * size; };
      for (int64_t i = 0; i < std::ssize(from); ++i) {
        if (from[i] == i) continue;
        if (std::ranges::count(from.subspan(i), i)) std::memcpy(&saved[i * bytes], row(i), bytes);
        const bool is_gone = from[i] < i && from[from[i]] != from[i];
        std::memcpy(row(i), is_gone ? &saved[from[i] * bytes] : row(from[i]), bytes);
      }
    }
  }
  return true;
}

}  // namespace

void bind_tokens(py::module_& module) {
  module.def("append_tokens", [](py::handle held, py::handle added, int64_t use) {
    if (!is_plain_tensor(held.ptr()) || !is_plain_tensor(added.ptr())) return ops::OptionalTensor();
    return append_tokens(ops::Emitter::at_once(), THPVariable_Unpack(held.ptr()),
                         THPVariable_Unpack(added.ptr()), use);
  });
  module.def("append_op", [] {
    return program::Op{"program::append_tokens", program::Kind::view, ops::unboxed(append_tokens),
                       [](ops::Stack& stack) {
                         stack = {at::cat({stack[0].toTensor(), stack[1].toTensor()}, -2)};
                       }};
  });
  module.def("is_only_holder", is_only_holder);
  module.def("reorder_tokens", reorder_tokens);
}

}  // namespace intel_ext::python
