// One fused group's settings, parsed once, and its call into the dispatcher.
//
// Going through `torch.ops` would parse some twenty arguments on every call.

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Exceptions.h>

#include "ops/checks.h"
#include "ops/device/devices.h"
#include "ops/host.h"
#include "ops/layout.h"
#include "ops/quantized/call.h"
#include "ops/route.h"
#include "python/bindings.h"

namespace intel_ext::python {
namespace {

using ops::given;
using ops::OptionalTensor;

// How the model's own code wrote a residual's add or multiply, which decides the dtype and layout
// that stock gives its result.
enum class Order {
  second,    // y + residual
  first,     // residual + y
  in_place,  // y += residual
};

Order parse_order(const std::string& name) {
  return name == "first" ? Order::first : name == "in_place" ? Order::in_place : Order::second;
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
  const char* route() const {
    return !group_size_ && ops::integer_route(shape_.size() != 3) == ops::Route::onednn
               ? "onednn"
               : "intel_ext";
  }

  std::optional<ops::QuantizedLayer> bind(py::handle tensors, const ops::Layer& layer,
                                          const ops::Geometry& geometry) const {
    OptionalTensor t[7];
    if (!PyTuple_Check(tensors.ptr()) || PyTuple_GET_SIZE(tensors.ptr()) != 7) return {};
    for (size_t i = 0; i < 7; ++i) {
      PyObject* object = PyTuple_GET_ITEM(tensors.ptr(), i);
      if (object == Py_None && i >= 2) continue;
      if (!is_plain_tensor(object)) return {};
      t[i] = THPVariable_Unpack(object);
    }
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

// Through the dispatcher, so that a trace records it.
at::Tensor match_layout(const at::Tensor& input, const OptionalTensor& source = {},
                        const OptionalTensor& leader = {}) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("intel_ext::match_layout", "")
                             .typed<decltype(ops::match_layout)>();
  return op.call(input, source, leader);
}

class FusedCall {
 public:
  // Takes the dataclasses of intel_ext/ops/fused_call.py. `geometry` is None for a linear layer,
  // and `form` unless the layer is quantized.
  FusedCall(py::object geometry, py::object tail, py::object policy, py::object form)
      : is_convolution_(!geometry.is_none()),
        norm_eps_(tail.attr("norm_eps").cast<double>()),
        norm_promotes_(tail.attr("norm_promotes").cast<bool>()),
        activation_(tail.attr("activation").cast<std::string>()),
        activation_args_(tail.attr("activation_args").cast<std::vector<double>>()),
        after_op_(tail.attr("after_op").cast<std::string>()),
        before_order_(parse_order(tail.attr("before_order").cast<std::string>())),
        after_order_(parse_order(tail.attr("after_order").cast<std::string>())),
        resets_strides_(tail.attr("resets_strides").cast<bool>()),
        dtype_(policy.attr("dtype").cast<std::optional<at::ScalarType>>()),
        narrow_(policy.attr("narrow").cast<bool>()),
        channels_last_(policy.attr("channels_last").cast<bool>()),
        prepack_(policy.attr("prepack").cast<bool>()),
        auto_kernel_(policy.attr("auto_kernel").cast<bool>()),
        winograd_(policy.attr("winograd").cast<bool>()) {
    if (!form.is_none()) form_.emplace(form);
    if (!is_convolution_) return;
    axes_ = geometry.attr("axes").cast<int64_t>();
    stride_ = integers(geometry.attr("stride"));
    same_ = py::isinstance<py::str>(geometry.attr("padding"));
    if (!same_) padding_ = integers(geometry.attr("padding"));
    dilation_ = integers(geometry.attr("dilation"));
    transposed_ = geometry.attr("transposed").cast<bool>();
    output_padding_ = integers(geometry.attr("output_padding"));
    groups_ = geometry.attr("groups").cast<int64_t>();
  }

  // Takes (input, weight, bias, norm_mean, norm_var, norm_weight, norm_bias, before, slope, after).
  // Returns None where the op would not do what the separate stock calls do.
  py::object call(const py::args& args) const {
    std::optional<ops::Layer> layer = gather(args);
    if (!layer) return py::none();
    at::DimVector padding;
    const ops::Geometry geometry = geometry_for(*layer, padding);
    if (!tail_fits(*layer, geometry)) return py::none();
    at::Tensor result;
    if (form_) {
      const auto quantized = form_->bind(args[1], *layer, geometry);
      if (!quantized) return py::none();
      const py::gil_scoped_release release;
      // Its autograd kernel, which only refuses a backward pass, is boxed.
      std::optional<at::AutoDispatchBelowADInplaceOrView> below;
      if (!ops::needs_gradient(*layer)) below.emplace();
      result = ops::quantized_layer(*quantized);
    } else {
      const py::gil_scoped_release release;
      result = is_convolution_ ? ops::convolution(*layer, geometry) : ops::linear(*layer);
    }
    if (is_convolution_ && resets_strides_ && !channels_last_ && result.is_contiguous() &&
        ops::looks_channels_last(result)) {
      result = match_layout(result);
    }
    return py::reinterpret_steal<py::object>(THPVariable_Wrap(std::move(result)));
  }

  std::string route(const at::Tensor& weight) const {
    if (form_) return weight.is_cpu() ? form_->route() : "twin";
    if (groups_ <= 0 || weight.dim() != axes_ + 2) return "twin";
    ops::Layer layer = {{weight, weight, {}}, {}, {}};
    choose_dtypes(layer);
    if (!ops::has_kernels(weight.scalar_type())) return "twin";
    if (ops::is_on_device(weight)) {
      const std::string obstacle = ops::device_obstacle(weight.device());
      return name_of(ops::device_route(weight, layer.compute_dtype())) +
             (obstacle.empty() ? "" : " (our kernels: " + obstacle + ")");
    }
    at::DimVector padding;
    switch (is_convolution_ ? ops::convolution_route(layer, geometry_for(layer, padding))
                            : ops::linear_route(layer)) {
      case ops::Route::ours: return "intel_ext";
      case ops::Route::onednn: return "onednn";
      default: return "stock";
    }
  }

 private:
  std::optional<ops::Layer> gather(const py::args& args) const {
    TORCH_CHECK_TYPE(args.size() == 10, "a fused call takes 10 tensors, but got ", args.size());
    OptionalTensor t[10];
    for (size_t i = 0; i < 10; ++i) {
      PyObject* object = PyTuple_GET_ITEM(args.ptr(), i);
      if (object == Py_None && i >= 2) continue;
      if (form_ && i == 1) {
        t[i] = form_->stand_in();
        continue;
      }
      if (!is_plain_tensor(object)) return {};
      t[i] = THPVariable_Unpack(object);
      const at::ScalarType dtype = t[i]->scalar_type();
      if (!(ops::has_kernels(dtype) || dtype == at::kDouble || (form_ && dtype == at::kByte)))
        return {};
    }
    if (t[1]->dim() != axes_ + 2 || (t[2] && t[2]->sizes() != at::IntArrayRef{outputs(*t[1])}))
      return {};
    ops::Layer layer = {{*t[0], *t[1], t[2]},
                        {t[3], t[4], t[5], t[6], norm_eps_, t[7], activation_, activation_args_,
                         t[8], t[9], after_op_},
                        {}};
    choose_dtypes(layer);
    return layer;
  }

  int64_t outputs(const at::Tensor& weight) const {
    return transposed_ ? weight.size(1) * groups_ : weight.size(0);
  }

  // The result gets the dtype that the stock calls would give it, unless it may stay `narrow_`.
  void choose_dtypes(ops::Layer& layer) const {
    const at::ScalarType stored = layer.operands.weight.scalar_type();
    const auto autocast = ops::autocast_dtype(layer.operands);
    const bool lowered =
        dtype_ && stored != at::kDouble && layer.operands.input.scalar_type() != at::kDouble;
    at::ScalarType out = autocast                                     ? *autocast
                         : lowered && narrow_ && stored == at::kFloat ? *dtype_
                                                                      : stored;
    const auto promote = [&](const OptionalTensor& residual, Order order) {
      if (residual && order != Order::in_place)
        out = c10::promoteTypes(out, residual->scalar_type());
    };
    if (norm_promotes_ && (autocast || !lowered || !narrow_)) {
      const ops::Epilogue& e = layer.epilogue;
      for (const auto* t : {&e.norm_mean, &e.norm_var, &e.norm_weight, &e.norm_bias})
        promote(*t, Order::second);
    }
    promote(layer.epilogue.before, before_order_);
    if (autocast && layer.epilogue.slope) out = *autocast;
    promote(layer.epilogue.after, after_order_);
    layer.policy = {autocast  ? autocast
                    : lowered ? dtype_
                              : std::nullopt,
                    out, prepack_, auto_kernel_, winograd_};
  }

  // The geometry refers to `padding`.
  ops::Geometry geometry_for(const ops::Layer& layer, at::DimVector& padding) const {
    padding.assign(padding_.begin(), padding_.end());
    if (same_) {
      padding.resize(2 * axes_);
      for (int64_t axis = 0; axis < axes_; ++axis) {
        const int64_t total = (layer.operands.weight.size(axis + 2) - 1) * dilation_.at(axis);
        padding[axis] = total / 2;
        padding[axes_ + axis] = total - total / 2;
      }
    }
    return {stride_, padding, dilation_, transposed_, output_padding_, groups_, channels_last_};
  }

  bool tail_fits(const ops::Layer& layer, const ops::Geometry& geometry) const {
    const ops::Epilogue& e = layer.epilogue;
    const at::Tensor& input = layer.operands.input;
    // Off the CPU, autocast computes softplus in fp32.
    if (!input.is_cpu() && activation_ == "softplus" && ops::autocast_dtype(layer.operands))
      return false;
    // Stock's norm and PReLU work along axis 1, whatever the layer's channel axis is.
    const bool per_channel = e.norm_mean || (e.slope && e.slope->numel() > 1);
    if (per_channel && input.dim() != axes_ + 2) return false;
    // A norm that is written out in tensor ops broadcasts, and differentiates its statistics.
    for (const auto* t : {&e.norm_mean, &e.norm_var, &e.norm_weight, &e.norm_bias}) {
      if (norm_promotes_ && ((*t)->sizes() != at::IntArrayRef{outputs(layer.operands.weight)} ||
                             (*t)->requires_grad()))
        return false;
    }
    if (!e.before && !e.after) return true;

    const at::SymDimVector result = is_convolution_
                                        ? ops::convolution_shape(layer.operands, geometry).result
                                        : ops::linear_shape(layer.operands);
    const auto fits = [&](const OptionalTensor& residual, Order order) {
      if (!residual) return true;
      if (residual->dim() == 0 || residual->device() != input.device()) return false;
      if (!ops::broadcasts_to(residual->sym_sizes(), result)) return false;
      if (order != Order::first) return true;
      const bool channels_last = is_convolution_ && residual->dim() == axes_ + 2 &&
                                 ops::result_is_channels_last(layer.operands, geometry);
      if (channels_last && ops::is_dense_channels_last(*residual)) return true;
      return residual->is_contiguous() && (!channels_last || geometry.channels_last);
    };
    return fits(e.before, before_order_) && fits(e.after, after_order_);
  }

  std::optional<QuantizedForm> form_;
  bool is_convolution_;
  int64_t axes_ = 0;
  std::vector<int64_t> stride_ = {1}, padding_ = {0}, dilation_ = {1}, output_padding_;
  bool same_ = false;
  bool transposed_ = false;
  int64_t groups_ = 1;

  double norm_eps_;
  bool norm_promotes_;
  std::string activation_;
  std::vector<double> activation_args_;
  std::string after_op_;
  Order before_order_, after_order_;
  bool resets_strides_;

  std::optional<at::ScalarType> dtype_;
  bool narrow_, channels_last_, prepack_, auto_kernel_, winograd_;
};

bool looks_channels_last(py::handle value) {
  return is_plain_tensor(value.ptr()) && ops::looks_channels_last(THPVariable_Unpack(value.ptr()));
}

// Each source is a tensor, or the answer for one that was asked earlier.
bool any_is_channels_last(const py::args& sources) {
  return std::any_of(sources.begin(), sources.end(), [](py::handle source) {
    return source.ptr() == Py_True || looks_channels_last(source);
  });
}

// Whether stock's `value` would be as channels-last as its sources. With one channel or one pixel
// both layouts are the same bytes, and only the strides pass the layout on.
bool stays_channels_last(py::handle value, bool strides_were_reset, const py::args& sources) {
  if (!is_plain_tensor(value.ptr()) || !any_is_channels_last(sources)) return false;
  const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
  return !tensor.is_contiguous() || (!strides_were_reset && ops::looks_channels_last(tensor));
}

// `value`, a convolution's result, in the layout that stock would have given it.
py::object restore_layout(py::object value, py::handle leader, const py::args& sources) {
  if (!is_plain_tensor(value.ptr())) return value;
  const at::Tensor tensor = THPVariable_Unpack(value.ptr());
  const bool was_channels_last = any_is_channels_last(sources);
  const OptionalTensor source = was_channels_last ? OptionalTensor(tensor) : std::nullopt;
  OptionalTensor first;
  if (is_plain_tensor(leader.ptr())) first = THPVariable_Unpack(leader.ptr());
  if (was_channels_last && !first) return value;

  at::Tensor result;
  {
    const py::gil_scoped_release release;
    result = match_layout(tensor, source, first);
  }
  return py::cast(std::move(result));
}

}  // namespace

void bind_fused_call(py::module_& module) {
  py::class_<FusedCall>(module, "FusedCall")
      .def(py::init<py::object, py::object, py::object, py::object>())
      .def("call", &FusedCall::call)
      .def("route", &FusedCall::route);
  module.def("device_route",
             [](c10::Device device, at::ScalarType dtype, bool kernels, bool onednn_ops) {
               return name_of(ops::device_route(device.type(), dtype, {kernels, onednn_ops}));
             });
  module.def("restore_layout", restore_layout);
  module.def("looks_channels_last", looks_channels_last);
  module.def("stays_channels_last", stays_channels_last);
}

}  // namespace intel_ext::python
