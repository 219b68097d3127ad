// Building and calling programs, for intel_ext/program.

#include "program/builder.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/MemoryFormat.h>

#include "program/stock_ops.h"
#include "python/bindings.h"

namespace intel_ext::python {
namespace {

using c10::IValue;
using program::Builder;
using program::Registers;

IValue literal_of(py::handle value) {
  PyObject* object = value.ptr();
  if (value.is_none()) return {};
  if (PyBool_Check(object)) return value.cast<bool>();
  if (PyLong_Check(object)) return value.cast<int64_t>();
  if (PyFloat_Check(object)) return value.cast<double>();
  if (PyUnicode_Check(object)) return value.cast<std::string>();
  if (THPDtype_Check(object)) return value.cast<at::ScalarType>();
  if (THPDevice_Check(object)) return value.cast<c10::Device>();
  if (THPLayout_Check(object)) return reinterpret_cast<THPLayout*>(object)->layout;
  if (THPMemoryFormat_Check(object)) return value.cast<at::MemoryFormat>();
  return value.cast<std::vector<int64_t>>();
}

// Nothing unless the value is of the type that the program was built for: a letter of
// intel_ext/program/values.py.
std::optional<IValue> input_of(PyObject* object, char type) {
  int overflow = 0;
  switch (type) {
    case 'T':
      return THPVariable_CheckExact(object) ? std::optional<IValue>(THPVariable_Unpack(object))
                                            : std::nullopt;
    case 'd':
      return THPDtype_Check(object) ? std::optional<IValue>(literal_of(object)) : std::nullopt;
    case 'b': return PyBool_Check(object) ? std::optional<IValue>(object == Py_True) : std::nullopt;
    case 'f':
      return PyFloat_CheckExact(object) ? std::optional<IValue>(PyFloat_AS_DOUBLE(object))
                                        : std::nullopt;
    case 'i':
      if (!PyLong_CheckExact(object)) return {};
      if (const int64_t n = PyLong_AsLongLongAndOverflow(object, &overflow); !overflow) return n;
      return {};
    case 's':
      if (!PyTuple_Check(object)) return {};
      for (const py::handle item : py::handle(object)) {
        if (!input_of(item.ptr(), 'i')) return {};
      }
      return py::handle(object).cast<std::vector<int64_t>>();
    default: return {};
  }
}

py::object object_of(const IValue& value) {
  if (value.isTensor()) return py::cast(value.toTensor());
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  py::tuple items(value.toListRef().size());
  for (size_t i = 0; i < items.size(); ++i) items[i] = object_of(value.toListRef()[i]);
  return items;
}

struct TypedProgram {
  // The outputs, or None if it declines.
  py::object call(const py::args& args) const {
    HANDLE_TH_ERRORS
    TORCH_CHECK_TYPE(args.size() == types.size(), "expected ", types.size(), " inputs");
    // A default device is such a mode.
    if (at::impl::torch_function_mode_enabled()) return py::none();
    ops::Stack inputs;
    inputs.reserve(types.size());
    for (size_t i = 0; i < types.size(); ++i) {
      std::optional<IValue> input = input_of(PyTuple_GET_ITEM(args.ptr(), i), types[i]);
      if (!input) return py::none();
      inputs.push_back(*std::move(input));
    }
    std::optional<ops::Stack> outputs;
    {
      const py::gil_scoped_release release;
      outputs = program->run(inputs, [] {
        const py::gil_scoped_acquire acquire;
        if (PyErr_CheckSignals() != 0) throw py::error_already_set();
      });
    }
    if (!outputs) return py::none();
    py::tuple result(outputs->size());
    for (size_t i = 0; i < outputs->size(); ++i) result[i] = object_of((*outputs)[i]);
    return result;
    END_HANDLE_TH_ERRORS_PYBIND
  }

  std::shared_ptr<program::Program> program;
  std::string types;  // of the inputs
};

// Gives up unless its two operands are equal.
program::Op check_op() {
  return {"program::check", program::Kind::size, [](ops::Emitter&, ops::Stack& stack) {
            const bool holds = stack[0] == stack[1];
            stack.clear();
            return holds;
          }};
}

// Python's own, by its symbol. It gives up where Python would raise, or need more bits.
program::Op integer_op(char symbol) {
  return {std::string("program::") + symbol, program::Kind::size,
          [symbol](ops::Emitter&, ops::Stack& stack) {
            const __int128 a = stack[0].toInt(), b = stack[1].toInt();
            if (b == 0 && (symbol == '/' || symbol == '%')) return false;
            const __int128 rest = b ? (a % b + b) % b : 0;
            const __int128 result = symbol == '+'   ? a + b
                                    : symbol == '-' ? a - b
                                    : symbol == '*' ? a * b
                                    : symbol == '%' ? rest
                                                    : (a - rest) / b;
            stack.assign(1, static_cast<int64_t>(result));
            return result == static_cast<int64_t>(result);
          }};
}

}  // namespace

void bind_program(py::module_& module) {
  py::class_<program::Op>(module, "Op");
  module.def("check_op", check_op);
  module.def("integer_op", integer_op);
  module.def("unpack_op", program::unpack_list);
  module.def("pack_op", [](bool of_tensors) {
    return program::pack_list(of_tensors ? c10::TypePtr(c10::TensorType::get())
                                         : c10::TypePtr(c10::IntType::get()));
  });
  module.def("pack_indexes_op", [] { return program::pack_list(c10::OptionalType::ofTensor()); });
  module.def("numbered_dtype", [](int number) { return static_cast<at::ScalarType>(number); });
  module.def("show_labels", [](bool shows) { program::shows_labels() = shows; });
  module.def("program_counts", [] {
    const program::Counts& c = program::counts();
    return std::tuple(c.calls.load(), c.failed.load(), c.bound.load(), c.repeated.load(),
                      c.dispatched.load());
  });
  py::class_<TypedProgram>(module, "Program").def("call", &TypedProgram::call);
  py::class_<Builder>(module, "Builder")
      .def(py::init<>())
      .def("input", &Builder::input)
      .def("literal", [](Builder& b, py::handle value) { return b.literal(literal_of(value)); })
      .def("floats", [](Builder& b, std::vector<double> values) { return b.literal(values); })
      .def("describe",
           [](Builder& b, const std::string& name, const Registers& operands) {
             return program::describe(name, b.literals(operands));
           })
      .def("add", &Builder::add)
      .def("set_label", &Builder::set_label)
      .def("mark", &Builder::mark)
      .def("go_back", &Builder::go_back)
      .def("work", &Builder::work)
      .def("finish", [](Builder& b, Registers outputs, std::string types, bool zeroes_padding) {
        return TypedProgram{
            std::exchange(b, {}).finish(std::move(outputs), /*in_script=*/false, zeroes_padding),
            std::move(types)};
      });
}

}  // namespace intel_ext::python
