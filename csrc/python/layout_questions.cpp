#include "python/layout_questions.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/ones.h>

#include "ops/checks.h"
#include "ops/layout.h"
#include "program/graph.h"

namespace intel_ext::python {
namespace {

using ops::OptionalTensor;

bool is_channels_last(py::handle value) {
  return is_plain_tensor(value.ptr()) && ops::looks_channels_last(THPVariable_Unpack(value.ptr()));
}

// A source is a tensor, or the answer for one that was asked earlier. A trace would hold that
// answer for good, so there it is the tensor itself.
py::object looks_channels_last(py::object value) {
  return is_tracing() ? value : py::bool_(is_channels_last(value));
}

// The source that decides the layout. The first stands for the input, and the rest are weights.
py::object deciding(const py::args& sources) {
  for (size_t i = sources.size(); i-- > 0;) {
    const py::object source = sources[i];
    if (source.ptr() == Py_True || is_channels_last(source) || (i == 0 && is_tracing()))
      return source;
  }
  return py::bool_(false);
}

// Whether stock's result of `call`'s convolution is channels-last. `input` counts as channels-last
// only if one of its `sources` is.
py::object convolves_channels_last(py::handle call, py::object input, py::object weight,
                                   const py::args& sources) {
  if (!is_plain_tensor(input.ptr()) || !is_plain_tensor(weight.ptr())) return py::bool_(false);
  const ops::Operands operands = {
      THPVariable_Unpack(input.ptr()), THPVariable_Unpack(weight.ptr()), {}};
  const py::object source =
      ops::weight_is_channels_last(operands.weight) ? weight : deciding(sources);
  if (source.ptr() == Py_False) return source;
  if (!is_tracing()) return py::bool_(convolution_layout(call)(operands));
  const py::object held = source.ptr() == Py_True ? input : source;
  return is_channels_last(held) && !convolution_layout(call)(operands) ? py::bool_(false) : held;
}

// With one channel or one pixel both layouts are the same bytes, and only the strides pass the
// layout on.
bool shows_channels_last(const at::Tensor& tensor, bool strides_were_reset) {
  return !tensor.is_contiguous() || (!strides_were_reset && ops::looks_channels_last(tensor));
}

// Whether stock's `value` would be as channels-last as its sources.
py::object stays_channels_last(py::handle value, bool strides_were_reset, const py::args& sources) {
  const py::object source = deciding(sources);
  if (!is_plain_tensor(value.ptr()) || source.ptr() == Py_False) return py::bool_(false);
  const bool stays = shows_channels_last(THPVariable_Unpack(value.ptr()), strides_were_reset);
  return stays && is_tracing() ? source : py::bool_(stays);
}

// `value`, a convolution's result, in the layout that stock would have given it.
py::object restore_layout(py::object value, py::handle leader, const py::args& sources) {
  if (!is_plain_tensor(value.ptr())) return value;
  const at::Tensor tensor = THPVariable_Unpack(value.ptr());
  const py::object decider = deciding(sources);
  OptionalTensor source, first;
  if (is_plain_tensor(leader.ptr())) first = THPVariable_Unpack(leader.ptr());
  if (is_tracing()) {
    if (is_plain_tensor(decider.ptr())) source = THPVariable_Unpack(decider.ptr());
  } else if (decider.ptr() != Py_False) {
    if (!first) return value;
    source = tensor;
  }

  at::Tensor result;
  {
    const py::gil_scoped_release release;
    result = traced_match_layout(tensor, source, first);
  }
  return py::cast(std::move(result));
}

// Of an elementwise op on two tensors, one of which stock has in channels-last. Which decides
// depends on the axes that each is broadcast along, so torch is asked.
bool mix_is_channels_last(const at::Tensor& first, const at::Tensor& second, bool first_is) {
  const auto small = [](const at::Tensor& like, bool channels_last) {
    at::DimVector sizes(like.sizes());
    for (int64_t& size : sizes) size = std::min<int64_t>(size, 2);
    const at::Tensor ones = at::ones(sizes, at::kFloat);
    return channels_last ? ones.movedim(1, -1).contiguous().movedim(-1, 1) : ones;
  };
  return ops::looks_channels_last(small(first, first_is).mul(small(second, !first_is)));
}

// The same questions as a program's nodes, where every source is an answer.
using Operands = c10::ArrayRef<c10::IValue>;

bool any_is_true(Operands answers) { return std::ranges::any_of(answers, &c10::IValue::toBool); }

program::Op question(const char* name, std::function<bool(Operands)> answer) {
  return {name, program::Kind::size, nullptr,
          [answer](ops::Stack& stack) { stack.assign(1, answer(stack)); }};
}

program::Op looks_op() {
  return question("program::looks_channels_last",
                  [](Operands a) { return ops::looks_channels_last(a[0].toTensor()); });
}

program::Op convolves_op(py::handle call) {
  return question("program::convolves_channels_last", [ask = convolution_layout(call)](Operands a) {
    return (ops::weight_is_channels_last(a[1].toTensor()) || any_is_true(a.slice(2))) &&
           ask({a[0].toTensor(), a[1].toTensor(), {}});
  });
}

program::Op stays_op() {
  return question("program::stays_channels_last", [](Operands a) {
    return any_is_true(a.slice(2)) && shows_channels_last(a[0].toTensor(), a[1].toBool());
  });
}

// Takes whether it is a `cat`, and then each operand with its answer.
program::Op joins_op() {
  return question("program::joins_channels_last", [](Operands a) {
    size_t yes = 0;
    for (size_t i = 2; i < a.size(); i += 2) yes += a[i].toBool();
    if (a[0].toBool() || yes == 0 || yes == a.size() / 2) return yes == a.size() / 2;
    return mix_is_channels_last(a[1].toTensor(), a[3].toTensor(), a[2].toBool());
  });
}

template <class Match>
void restore(ops::Stack& stack, const Match& match) {
  const at::Tensor value = stack[0].toTensor();
  const OptionalTensor leader = stack[1].toOptional<at::Tensor>();
  const bool stays = any_is_true(Operands(stack).slice(2));
  stack.assign(1, stays && !leader
                      ? value
                      : match(value, stays ? OptionalTensor(value) : std::nullopt, leader));
}

program::Op restore_op() {
  return {"intel_ext::match_layout", program::Kind::view,
          [](ops::Emitter& emit, ops::Stack& stack) {
            restore(stack,
                    [&](const auto&... operands) { return ops::match_layout(operands..., emit); });
            return true;
          },
          [](ops::Stack& stack) { restore(stack, traced_match_layout); }};
}

}  // namespace

at::Tensor traced_match_layout(const at::Tensor& input, const OptionalTensor& source,
                               const OptionalTensor& leader) {
  static const auto op =
      c10::Dispatcher::singleton()
          .findSchemaOrThrow("intel_ext::match_layout", "")
          .typed<at::Tensor(const at::Tensor&, const OptionalTensor&, const OptionalTensor&)>();
  return op.call(input, source, leader);
}

void bind_layout_questions(py::module_& module) {
  module.def("looks_channels_last", looks_channels_last).def("looks_op", looks_op);
  module.def("convolves_channels_last", convolves_channels_last).def("convolves_op", convolves_op);
  module.def("stays_channels_last", stays_channels_last).def("stays_op", stays_op);
  module.def("mix_is_channels_last", mix_is_channels_last).def("joins_op", joins_op);
  module.def("restore_layout", restore_layout).def("restore_op", restore_op);
}

}  // namespace intel_ext::python
