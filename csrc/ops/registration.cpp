// The ops' schemas, and their kernels for each dispatch key.
//
// Schemas live in users' archives: they may only grow, by arguments with defaults at the end.

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "ops/as_written.h"
#include "ops/autograd/functions.h"
#include "ops/cpu_ops.h"
#include "ops/device/devices.h"
#include "ops/device/layers.h"
#include "ops/layout.h"
#include "ops/plain_calls.h"

#define OPERANDS_SCHEMA "Tensor input, Tensor weight, Tensor? bias=None, "
#define GEOMETRY_SCHEMA                                                              \
  "int[] stride=[1], int[] padding=[0], int[] dilation=[1], bool transposed=False, " \
  "int[] output_padding=[0], int groups=1, bool channels_last=False, "
#define TAIL_SCHEMA                                                                                \
  INTEL_EXT_EPILOGUE_SCHEMA                                                                        \
  "ScalarType? dtype=None, ScalarType? out_dtype=None, bool prepack=True, bool auto_kernel=True, " \
  "bool winograd=True, int as_written=0"

namespace intel_ext::ops {
namespace {

using Optional = const OptionalTensor&;
using OptionalDtype = std::optional<at::ScalarType>;

// The C++ form of a schema whose own arguments, between the operands and the tail, are `Middle`.
template <class... Middle>
using Signature = at::Tensor(const at::Tensor&, const at::Tensor&, Optional, Middle..., Optional,
                             Optional, Optional, Optional, double, Optional, std::string_view,
                             at::ArrayRef<double>, Optional, Optional, std::string_view,
                             OptionalDtype, OptionalDtype, bool, bool, bool, int64_t);

// Calls `f` with the arguments in schema order.
template <class F, class... Middle>
at::Tensor spread_layer(const F& f, const Layer& layer, int64_t written, Middle... middle) {
  const auto& [o, e, p] = layer;
  return f(o.input, o.weight, o.bias, middle..., e.norm_mean, e.norm_var, e.norm_weight,
           e.norm_bias, e.norm_eps, e.before, e.activation, e.activation_args, e.slope, e.after,
           e.after_op, p.dtype, p.out_dtype, p.prepack, p.auto_kernel, p.winograd, written);
}

// What both calls hold. Its fields are in schema order, so that a list of arguments fills it.
struct Arguments {
  Layer layer;
  int64_t written;
};

struct LinearCall : Arguments {
  using Function = Signature<>;
  static constexpr const char* kName = kLinear;

  template <class... Args>
  static LinearCall gather(const Args&... args) {
    return {{args...}};
  }
  static LinearCall of(const WrittenCall& call) { return {{call.layer(), 0}}; }
  WrittenCall as_written() const { return {layer, nullptr, written}; }
  template <class F>
  static at::Tensor spread(const F& f, const Layer& layer, int64_t written) {
    return spread_layer(f, layer, written);
  }
  template <class F>
  at::Tensor spread(const F& f) const {
    return spread(f, layer, written);
  }
  at::Tensor emit(Emitter& emitter) const { return linear_cpu(layer, emitter); }
  at::Tensor device() const { return linear_device(layer); }
  at::Tensor with_gradient(Emitter&) const { return linear_with_gradient(layer); }
};

struct ConvolutionCall : Arguments {
  using Function = Signature<at::IntArrayRef, at::IntArrayRef, at::IntArrayRef, bool,
                             at::IntArrayRef, int64_t, bool>;
  static constexpr const char* kName = kConvolution;

  template <class... Tail>
  static ConvolutionCall gather(const at::Tensor& input, const at::Tensor& weight, Optional bias,
                                at::IntArrayRef stride, at::IntArrayRef padding,
                                at::IntArrayRef dilation, bool transposed,
                                at::IntArrayRef output_padding, int64_t groups, bool channels_last,
                                const Tail&... tail) {
    return {{input, weight, bias, tail...},
            {stride, padding, dilation, transposed, output_padding, groups, channels_last}};
  }
  static ConvolutionCall of(const WrittenCall& call) {
    return {{call.layer(), 0}, call.geometry()};
  }
  WrittenCall as_written() const { return {layer, &geometry, written}; }
  template <class F>
  static at::Tensor spread(const F& f, const Layer& layer, int64_t written, const Geometry& g) {
    return spread_layer(f, layer, written, g.stride, g.padding, g.dilation, g.transposed,
                        g.output_padding, g.groups, g.channels_last);
  }
  template <class F>
  at::Tensor spread(const F& f) const {
    return spread(f, layer, written, geometry);
  }
  at::Tensor emit(Emitter& emitter) const { return convolution_cpu(layer, geometry, emitter); }
  at::Tensor device() const { return convolution_device(layer, geometry); }
  at::Tensor with_gradient(Emitter&) const { return convolution_with_gradient(layer, geometry); }

  Geometry geometry;
};

// `on_cpu` is null for a kernel that takes every tensor for a device's.
template <class Call>
at::Tensor run_call(const Call& call, at::Tensor (Call::*on_cpu)(Emitter&) const,
                    Emitter& emit = Emitter::at_once()) {
  if (!call.written) {
    if (on_cpu && !is_on_device(call.layer.operands.input)) return (call.*on_cpu)(emit);
    emit.once();
    return call.device();
  }
  const WrittenCall written = call.as_written();
  if (!written.operands_fit() || !written.tail_fits()) {
    emit.once();
    return written.in_steps();
  }
  const at::Tensor result = run_call(Call::of(written), on_cpu, emit);
  return written.must_reset_strides(result) ? match_layout(result, {}, {}, emit) : result;
}

// A script graph may hand it the result of stock steps, which need have no strides.
at::Tensor match_any_layout(const at::Tensor& input, Optional source, Optional leader) {
  const auto if_strided = [](Optional t) { return given(t) && is_strided(*t) ? t : std::nullopt; };
  if (input.defined() && !is_strided(input)) return input;
  return match_layout(input, if_strided(source), if_strided(leader));
}

template <class Call, class Function = typename Call::Function>
struct Op;

template <class Call, class... Args>
struct Op<Call, at::Tensor(Args...)> {
  static const auto& handle() {
    static const auto typed = c10::Dispatcher::singleton()
                                  .findSchemaOrThrow(Call::kName, "")
                                  .template typed<at::Tensor(Args...)>();
    return typed;
  }

  static at::Tensor dispatch(Args... args) { return handle().call(args...); }

  // What the autocast kernel and the CPU's do together.
  static OptionalTensor row(Emitter& emit, Args... args) {
    Call call = Call::gather(args...);
    apply_autocast(call.layer, call.written, emit.in_script);
    const c10::impl::ExcludeDispatchKeyGuard plain(c10::autocast_dispatch_keyset);
    return run_call(call, &Call::emit, emit);
  }

  // The autocast kernel takes a call with `as_written` for TorchScript's, which a program's is not.
  static OptionalTensor row_with_gradient(Emitter&, Args... args) {
    if (!at::autocast::is_autocast_enabled(at::kCPU)) return handle().call(args...);
    Call call = Call::gather(args...);
    apply_autocast(call.layer, call.written, /*in_script=*/false);
    const c10::impl::ExcludeDispatchKeyGuard plain(c10::autocast_dispatch_keyset);
    return call.spread(dispatch);
  }

  static bool with_call(const Emitter& emit, c10::ArrayRef<c10::IValue> arguments,
                        c10::function_ref<bool(const Call&)> body) {
    Stack stack = arguments.vec();
    return call_unboxed<Args...>(stack,
                                 [&](Args... args) -> std::optional<bool> {
                                   Call call = Call::gather(args...);
                                   if (is_on_device(call.layer.operands.input)) return {};
                                   apply_autocast(call.layer, call.written, emit.in_script);
                                   if (!call.written) return body(call);
                                   const WrittenCall written = call.as_written();
                                   return written.operands_fit() && written.tail_fits() &&
                                          !written.drops_channels_last() && body(Call::of(written));
                                 }) &&
           stack[0].toBool();
  }

  static at::Tensor device(Args... args) { return run_call<Call>(Call::gather(args...), nullptr); }
  static at::Tensor cpu(Args... args) { return run_call(Call::gather(args...), &Call::emit); }

  static at::Tensor autograd(c10::DispatchKeySet keys, Args... args) {
    if (const Call call = Call::gather(args...); needs_gradient(call.layer))
      return run_call(call, &Call::with_gradient);
    const at::AutoDispatchBelowADInplaceOrView below;
    return handle().redispatch(keys & c10::after_ADInplaceOrView_keyset, args...);
  }

  // The op rounds its own operands, so that the weight stays the one whose packed copy is kept.
  static at::Tensor autocast(c10::DispatchKeySet keys, Args... args) {
    Call call = Call::gather(args...);
    apply_autocast(call.layer, call.written, /*in_script=*/true);
    const c10::impl::ExcludeDispatchKeyGuard plain(c10::autocast_dispatch_keyset);
    return call.spread([&](Args... cast) {
      return handle().redispatch(keys - c10::autocast_dispatch_keyset, cast...);
    });
  }

  static void implement(torch::Library& m, const char* name) {
    using c10::DispatchKey;
    m.impl(name, torch::dispatch(DispatchKey::CPU, TORCH_FN(cpu)));
    for (const auto key : {DispatchKey::CompositeExplicitAutograd, DispatchKey::NestedTensorCPU,
                           DispatchKey::NestedTensorCUDA}) {
      m.impl(name, torch::dispatch(key, TORCH_FN(device)));
    }
    m.impl(name, torch::dispatch(DispatchKey::Autograd, TORCH_FN(autograd)));
    for (const auto key :
         {DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA, DispatchKey::AutocastXPU}) {
      m.impl(name, torch::dispatch(key, TORCH_FN(autocast)));
    }
  }
};

OptionalTensor match_layout_row(Emitter& emit, const at::Tensor& input, Optional source,
                                Optional leader) {
  return match_layout(input, source, leader, emit);
}

const Row kLayerRows[] = {{kLinear, Op<LinearCall>::row},
                          {kConvolution, Op<ConvolutionCall>::row},
                          {with_gradient(kLinear), Op<LinearCall>::row_with_gradient},
                          {with_gradient(kConvolution), Op<ConvolutionCall>::row_with_gradient},
                          {"intel_ext::match_layout", match_layout_row}};

}  // namespace

bool with_linear(const Emitter& emit, c10::ArrayRef<c10::IValue> arguments,
                 c10::function_ref<bool(const Layer&)> body) {
  return Op<LinearCall>::with_call(emit, arguments,
                                   [&](const LinearCall& call) { return body(call.layer); });
}

bool with_convolution(const Emitter& emit, c10::ArrayRef<c10::IValue> arguments,
                      c10::function_ref<bool(const Layer&, const Geometry&)> body) {
  return Op<ConvolutionCall>::with_call(emit, arguments, [&](const ConvolutionCall& call) {
    return body(call.layer, call.geometry);
  });
}

bool needs_gradient(const Layer& layer) {
  const bool recording = at::GradMode::is_enabled();
  bool needed = false;
  layer.for_each_tensor([&](const char*, const at::Tensor& t) {
    needed =
        needed || (t.defined() && ((recording && t.requires_grad()) || t._fw_grad(0).defined()));
  });
  return needed;
}

std::optional<at::ScalarType> autocast_dtype(const Operands& operands) {
  for (const at::Tensor* t : {&operands.input, &operands.weight}) {
    if (!t->defined() || !t->is_floating_point() || t->scalar_type() == at::kDouble) return {};
  }
  const at::DeviceType device = operands.input.device().type();
  if (!at::autocast::is_autocast_available(device) || !at::autocast::is_autocast_enabled(device)) {
    return {};
  }
  return at::autocast::get_autocast_dtype(device);
}

at::Tensor linear(const Layer& layer) { return call_as_written(layer, nullptr, 0); }

at::Tensor convolution(const Layer& layer, const Geometry& geometry) {
  return call_as_written(layer, &geometry, 0);
}

at::Tensor call_as_written(const Layer& layer, const Geometry* geometry, int64_t written) {
  return geometry
             ? ConvolutionCall::spread(Op<ConvolutionCall>::dispatch, layer, written, *geometry)
             : LinearCall::spread(Op<LinearCall>::dispatch, layer, written);
}

void register_layers_for(c10::DispatchKey key) {
  auto* library = new torch::Library(torch::Library::IMPL, "intel_ext", key, __FILE__, __LINE__);
  library->impl("linear", TORCH_FN(Op<LinearCall>::device));
  library->impl("convolution", TORCH_FN(Op<ConvolutionCall>::device));
}

TORCH_LIBRARY(intel_ext, m) {
  m.def("linear(" OPERANDS_SCHEMA TAIL_SCHEMA ") -> Tensor", {at::Tag::pt2_compliant_tag});
  m.def("convolution(" OPERANDS_SCHEMA GEOMETRY_SCHEMA TAIL_SCHEMA ") -> Tensor",
        {at::Tag::pt2_compliant_tag});
  m.def("match_layout(Tensor(a) input, Tensor? source=None, Tensor? leader=None) -> Tensor(a)");
  m.impl("match_layout",
         torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(match_any_layout)));
  Op<LinearCall>::implement(m, "linear");
  Op<ConvolutionCall>::implement(m, "convolution");
}

}  // namespace intel_ext::ops
