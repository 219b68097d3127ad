// One fused group's settings, parsed once, and its call into the dispatcher.
//
// Going through `torch.ops` would parse some twenty arguments on every call.

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/Exceptions.h>

#include "ops/as_written.h"
#include "ops/checks.h"
#include "ops/device/devices.h"
#include "ops/host.h"
#include "ops/layout.h"
#include "ops/quantized/call.h"
#include "ops/route.h"
#include "program/graph.h"
#include "python/bindings.h"
#include "python/layout_questions.h"

namespace intel_ext::python {
namespace {

using ops::given;
using ops::OptionalTensor;

// The flag for the way in which the model wrote a residual, which decides the dtype and layout that
// stock gives its result.
int64_t order_flag(py::handle order, ops::Written first, ops::Written in_place) {
  const auto name = order.cast<std::string>();
  return name == "first" ? first : name == "in_place" ? in_place : int64_t{0};
}

std::vector<int64_t> integers(py::handle values) { return values.cast<std::vector<int64_t>>(); }

const char* name_of(ops::DeviceRoute route) {
  return route == ops::DeviceRoute::kernels  ? "intel_ext"
         : route == ops::DeviceRoute::onednn ? "onednn"
                                             : "twin";
}

// What a quantized layer has in place of a weight: intel_ext/ops/quantized_call.py's `Form`, and on
// each call its `Tensors`.
class QuantizedForm {
 public:
  explicit QuantizedForm(py::handle form)
      : shape_(integers(form.attr("shape"))),
        rounding_(form.attr("rounding").cast<std::string>()),
        group_size_(form.attr("group_size").cast<int64_t>()),
        stand_in_(ops::stand_in_weight(shape_, form.attr("dtype").cast<at::ScalarType>())) {}

  const at::Tensor& stand_in() const { return stand_in_; }
  const std::string& rounding() const { return rounding_; }

  std::optional<ops::QuantizedLayer> bind(const OptionalTensor* t, const ops::Layer& layer,
                                          const ops::Geometry& geometry) const {
    if (!t[0] || !t[1]) return {};
    return ops::QuantizedLayer{layer.operands.input,
                               {*t[0], *t[1], t[2], shape_, group_size_, geometry.groups},
                               layer.operands.bias,
                               rounding_,
                               t[3],
                               t[4],
                               t[5],
                               t[6],
                               geometry,
                               layer.epilogue,
                               layer.policy.out_dtype};
  }

 private:
  std::vector<int64_t> shape_;
  std::string rounding_;
  int64_t group_size_;
  at::Tensor stand_in_;
};

class FusedCall {
 public:
  // Takes the dataclasses of intel_ext/ops/fused_call.py. `geometry` is None for a linear layer,
  // and `form` unless the layer is quantized.
  FusedCall(py::object geometry, py::object tail, py::object policy, py::object form)
      : is_convolution_(!geometry.is_none()),
        norm_eps_(tail.attr("norm_eps").cast<double>()),
        activation_(tail.attr("activation").cast<std::string>()),
        activation_args_(tail.attr("activation_args").cast<std::vector<double>>()),
        after_op_(tail.attr("after_op").cast<std::string>()),
        dtype_(policy.attr("dtype").cast<std::optional<at::ScalarType>>()),
        channels_last_(policy.attr("channels_last").cast<bool>()),
        prepack_(policy.attr("prepack").cast<bool>()),
        auto_kernel_(policy.attr("auto_kernel").cast<bool>()),
        winograd_(policy.attr("winograd").cast<bool>()) {
    const auto note = [&](py::handle on, ops::Written flag) {
      if (on.cast<bool>()) written_ |= flag;
    };
    note(tail.attr("norm_promotes"), ops::kNormPromotes);
    note(tail.attr("resets_strides"), ops::kResetsStrides);
    note(policy.attr("narrow"), ops::kNarrowResult);
    note(policy.attr("narrow_input"), ops::kNarrowInput);
    note(policy.attr("open_ended"), ops::kOpenEnded);
    written_ |= order_flag(tail.attr("before_order"), ops::kBeforeFirst, ops::kBeforeInPlace) |
                order_flag(tail.attr("after_order"), ops::kAfterFirst, ops::kAfterInPlace);
    if (!form.is_none()) form_.emplace(form);
    if (!is_convolution_) return;
    axes_ = geometry.attr("axes").cast<int64_t>();
    stride_ = integers(geometry.attr("stride"));
    if (py::isinstance<py::str>(geometry.attr("padding"))) {
      written_ |= ops::kSamePadding;
    } else {
      padding_ = integers(geometry.attr("padding"));
    }
    dilation_ = integers(geometry.attr("dilation"));
    transposed_ = geometry.attr("transposed").cast<bool>();
    output_padding_ = integers(geometry.attr("output_padding"));
    groups_ = geometry.attr("groups").cast<int64_t>();
  }

  // Takes (input, weight, bias, norm_mean, norm_var, norm_weight, norm_bias, before, slope, after).
  // Returns None where the op would not do what the separate stock calls do.
  py::object call(const py::args& args) const {
    TORCH_CHECK_TYPE(args.size() == kOperands, "a fused call takes 10 tensors, but got ",
                     args.size());
    Tensors t;
    const auto take = [&](py::handle values, size_t index, size_t place) {
      PyObject* object = PyTuple_GET_ITEM(values.ptr(), index);
      if (object != Py_None && is_plain_tensor(object)) t[place] = THPVariable_Unpack(object);
      return object == Py_None || t[place];
    };
    for (size_t i = 0; i < kOperands; ++i) {
      if (!(form_ && i == 1) && !take(args, i, i)) return py::none();
    }
    if (form_) {
      const py::handle weight = args[1];
      if (!PyTuple_Check(weight.ptr()) || PyTuple_GET_SIZE(weight.ptr()) != kWeightParts)
        return py::none();
      for (size_t i = 0; i < kWeightParts; ++i) {
        if (!take(weight, i, kOperands + i)) return py::none();
      }
    }
    at::Tensor result;
    {
      const py::gil_scoped_release release;
      result = run(t, nullptr);
    }
    return py::reinterpret_steal<py::object>(THPVariable_Wrap(std::move(result)));
  }

  // For a quantized layer, whose op has no `as_written`. It takes None for the weight, and the
  // weight's parts last.
  program::Op as_op() const {
    const std::string linear = std::string(ops::kQuantizedLinear) + form_.value().rounding();
    return {is_convolution_ ? ops::kQuantizedLayer : linear, program::Kind::compute,
            [*this](ops::Emitter& emit, ops::Stack& stack) {
              Tensors t;
              for (size_t i = 0; i < t.size(); ++i)
                t[i] = std::move(stack.at(i)).toOptional<at::Tensor>();
              at::Tensor result = run(t, &emit);
              if (!result.defined()) return false;
              stack.assign(1, std::move(result));
              return true;
            }};
  }

  int64_t written() const { return written_; }

  // Of the convolution alone.
  bool stock_is_channels_last(const ops::Operands& operands) const {
    if (operands.weight.dim() != axes_ + 2) return false;
    ops::Layer layer = {operands, {}, {}};
    int64_t written = written_;
    ops::apply_autocast(layer, written, /*in_script=*/false);
    const ops::Geometry window = geometry();
    return ops::WrittenCall(layer, &window, written).stock_is_channels_last();
  }

  std::string route(const at::Tensor& weight) const {
    if (form_) return weight.is_cpu() ? "intel_ext" : "twin";
    if (groups_ <= 0 || weight.dim() != axes_ + 2) return "twin";
    ops::Layer wish = {{weight, weight, {}}, {}, policy()};
    int64_t written = written_;
    ops::apply_autocast(wish, written, /*in_script=*/false);
    const ops::Geometry window = geometry();
    const ops::WrittenCall call(wish, is_convolution_ ? &window : nullptr, written);
    const ops::Layer& layer = call.layer();
    if (!ops::has_kernels(weight.scalar_type())) return "twin";
    if (ops::is_on_device(weight)) {
      const std::string obstacle = ops::device_obstacle(weight.device());
      return name_of(ops::device_route(weight, layer.compute_dtype())) +
             (obstacle.empty() ? "" : " (our kernels: " + obstacle + ")");
    }
    switch (is_convolution_ ? ops::convolution_route(layer, call.geometry())
                            : ops::linear_route(layer)) {
      case ops::Route::ours: return "intel_ext";
      case ops::Route::onednn: return "onednn";
      default: return "stock";
    }
  }

 private:
  static constexpr size_t kOperands = 10, kWeightParts = 7;
  using Tensors = std::array<OptionalTensor, kOperands + kWeightParts>;

  // Through the dispatcher, unless there is an emitter. Undefined if it must run in steps.
  at::Tensor run(Tensors& t, ops::Emitter* emit) const {
    std::optional<ops::Layer> layer = gather(t);
    if (!layer) return {};
    // A trace holds no autocast regions.
    if (is_tracing() && ops::autocast_is_turned_off(layer->operands.input.device().type()))
      layer->policy.dtype.reset();
    int64_t written = written_;
    ops::apply_autocast(*layer, written, /*in_script=*/false);
    const ops::Geometry window = geometry();
    const ops::Geometry* if_any = is_convolution_ ? &window : nullptr;
    const ops::WrittenCall call(*layer, if_any, written);
    if (!(form_ || call.operands_fit()) || !call.tail_fits()) return {};
    at::Tensor result;
    if (form_) {
      // That op has no `as_written`, and a trace may be given an input of another rank.
      const ops::Epilogue& e = layer->epilogue;
      if (!is_convolution_ && (e.norm_mean || e.slope) && is_tracing()) return {};
      const auto quantized =
          form_->bind(&t[kOperands], call.layer(), if_any ? call.geometry() : window);
      if (!quantized) return {};
      result = emit ? ops::quantized_cpu(*quantized, *emit) : ops::quantized_layer(*quantized);
    } else {
      // A trace must decide afresh for each input.
      result = is_tracing()      ? ops::call_as_written(*layer, if_any, written)
               : is_convolution_ ? ops::convolution(call.layer(), call.geometry())
                                 : ops::linear(call.layer());
    }
    if (!call.must_reset_strides(result)) return result;
    return emit ? ops::match_layout(result, {}, {}, *emit) : traced_match_layout(result);
  }

  std::optional<ops::Layer> gather(Tensors& t) const {
    if (form_) {
      for (const OptionalTensor& operand : c10::ArrayRef(t.data(), kOperands)) {
        const at::ScalarType dtype = operand ? operand->scalar_type() : at::kFloat;
        if (!ops::has_kernels(dtype) && dtype != at::kDouble && dtype != at::kByte) return {};
      }
      t[1] = form_->stand_in();
    }
    if (!t[0] || !t[1] || t[1]->dim() != axes_ + 2) return {};
    return ops::Layer{{*t[0], *t[1], t[2]},
                      {t[3], t[4], t[5], t[6], norm_eps_, t[7], activation_, activation_args_, t[8],
                       t[9], after_op_},
                      policy()};
  }

  ops::Policy policy() const { return {dtype_, {}, prepack_, auto_kernel_, winograd_}; }

  ops::Geometry geometry() const {
    return {stride_, padding_, dilation_, transposed_, output_padding_, groups_, channels_last_};
  }

  std::optional<QuantizedForm> form_;
  bool is_convolution_;
  int64_t axes_ = 0;
  std::vector<int64_t> stride_ = {1}, padding_ = {0}, dilation_ = {1}, output_padding_;
  bool transposed_ = false;
  int64_t groups_ = 1;

  double norm_eps_;
  std::string activation_;
  std::vector<double> activation_args_;
  std::string after_op_;
  int64_t written_ = ops::kAsWritten;

  std::optional<at::ScalarType> dtype_;
  bool channels_last_, prepack_, auto_kernel_, winograd_;
};

}  // namespace

LayoutQuestion convolution_layout(py::handle fused_call) {
  return [call = fused_call.cast<FusedCall>()](const ops::Operands& operands) {
    return call.stock_is_channels_last(operands);
  };
}

void bind_fused_call(py::module_& module) {
  py::class_<FusedCall>(module, "FusedCall")
      .def(py::init<py::object, py::object, py::object, py::object>())
      .def("call", &FusedCall::call)
      .def("as_op", &FusedCall::as_op)
      .def_property_readonly("written", &FusedCall::written)
      .def("route", &FusedCall::route);
  module.def("device_route",
             [](c10::Device device, at::ScalarType dtype, bool kernels, bool onednn_ops) {
               return name_of(ops::device_route(device.type(), dtype, {kernels, onednn_ops}));
             });
  module.def("autocast_is_turned_off",
             [](c10::Device device) { return ops::autocast_is_turned_off(device.type()); });
  module.def("autocast_depth", ops::autocast_depth);
  module.def("region_floor", [] { return ops::region_floor(); });
  module.def("set_region_floor", [](std::optional<int> floor) { ops::region_floor() = floor; });
}

}  // namespace intel_ext::python
