// The ops' schemas, and their kernels for each dispatch key.
//
// Schemas live in users' archives: they may only grow, by arguments with defaults at the end.

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "ops/autograd/functions.h"
#include "ops/cpu_ops.h"
#include "ops/device/devices.h"
#include "ops/device/layers.h"
#include "ops/layout.h"

#define OPERANDS_SCHEMA "Tensor input, Tensor weight, Tensor? bias=None, "
#define GEOMETRY_SCHEMA                                                              \
  "int[] stride=[1], int[] padding=[0], int[] dilation=[1], bool transposed=False, " \
  "int[] output_padding=[0], int groups=1, bool channels_last=False, "
#define TAIL_SCHEMA                                                                                \
  INTEL_EXT_EPILOGUE_SCHEMA                                                                        \
  "ScalarType? dtype=None, ScalarType? out_dtype=None, bool prepack=True, bool auto_kernel=True, " \
  "bool winograd=True"

namespace intel_ext::ops {
namespace {

using Optional = const OptionalTensor&;
using OptionalDtype = std::optional<at::ScalarType>;

// The C++ form of a schema whose own arguments, between the operands and the tail, are `Middle`.
template <class... Middle>
using Signature = at::Tensor(const at::Tensor&, const at::Tensor&, Optional, Middle..., Optional,
                             Optional, Optional, Optional, double, Optional, std::string_view,
                             at::ArrayRef<double>, Optional, Optional, std::string_view,
                             OptionalDtype, OptionalDtype, bool, bool, bool);

// Calls `f` with the arguments in schema order.
template <class F, class... Middle>
at::Tensor spread_layer(const F& f, const Layer& layer, Middle... middle) {
  const auto& [o, e, p] = layer;
  return f(o.input, o.weight, o.bias, middle..., e.norm_mean, e.norm_var, e.norm_weight,
           e.norm_bias, e.norm_eps, e.before, e.activation, e.activation_args, e.slope, e.after,
           e.after_op, p.dtype, p.out_dtype, p.prepack, p.auto_kernel, p.winograd);
}

struct LinearCall {
  using Function = Signature<>;
  static constexpr const char* kName = kLinear;

  template <class... Args>
  static LinearCall gather(const Args&... args) {
    return {{args...}};
  }
  template <class F>
  static at::Tensor spread(const F& f, const Layer& layer) {
    return spread_layer(f, layer);
  }
  template <class F>
  at::Tensor spread(const F& f) const {
    return spread(f, layer);
  }
  at::Tensor cpu() const { return linear_cpu(layer); }
  at::Tensor device() const { return linear_device(layer); }
  at::Tensor with_gradient() const { return linear_with_gradient(layer); }

  Layer layer;
};

struct ConvolutionCall {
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
  template <class F>
  static at::Tensor spread(const F& f, const Layer& layer, const Geometry& g) {
    return spread_layer(f, layer, g.stride, g.padding, g.dilation, g.transposed, g.output_padding,
                        g.groups, g.channels_last);
  }
  template <class F>
  at::Tensor spread(const F& f) const {
    return spread(f, layer, geometry);
  }
  at::Tensor cpu() const { return convolution_cpu(layer, geometry); }
  at::Tensor device() const { return convolution_device(layer, geometry); }
  at::Tensor with_gradient() const { return convolution_with_gradient(layer, geometry); }

  Layer layer;
  Geometry geometry;
};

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
  static at::Tensor device(Args... args) { return Call::gather(args...).device(); }
  static at::Tensor cpu(Args... args) {
    const Call call = Call::gather(args...);
    return is_on_device(call.layer.operands.input) ? call.device() : call.cpu();
  }

  static at::Tensor autograd(c10::DispatchKeySet keys, Args... args) {
    if (const Call call = Call::gather(args...); needs_gradient(call.layer))
      return is_on_device(call.layer.operands.input) ? call.device() : call.with_gradient();
    const at::AutoDispatchBelowADInplaceOrView below;
    return handle().redispatch(keys & c10::after_ADInplaceOrView_keyset, args...);
  }

  // The op rounds its own operands, so that the weight stays the one whose packed copy is kept.
  static at::Tensor autocast(c10::DispatchKeySet keys, Args... args) {
    Call call = Call::gather(args...);
    if (const auto dtype = autocast_dtype(call.layer.operands)) call.layer.policy.dtype = dtype;
    const c10::impl::ExcludeDispatchKeyGuard plain(c10::autocast_dispatch_keyset);
    return call.spread([&](Args... cast) {
      return handle().redispatch(keys - c10::autocast_dispatch_keyset, cast...);
    });
  }

  static void implement(torch::Library& m, const char* name) {
    using c10::DispatchKey;
    m.impl(name, torch::dispatch(DispatchKey::CPU, TORCH_FN(cpu)));
    m.impl(name, torch::dispatch(DispatchKey::CompositeExplicitAutograd, TORCH_FN(device)));
    m.impl(name, torch::dispatch(DispatchKey::Autograd, TORCH_FN(autograd)));
    for (const auto key :
         {DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA, DispatchKey::AutocastXPU}) {
      m.impl(name, torch::dispatch(key, TORCH_FN(autocast)));
    }
  }
};

}  // namespace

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

at::Tensor linear(const Layer& layer) {
  return LinearCall::spread(Op<LinearCall>::dispatch, layer);
}

at::Tensor convolution(const Layer& layer, const Geometry& geometry) {
  return ConvolutionCall::spread(Op<ConvolutionCall>::dispatch, layer, geometry);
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
         torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(match_layout)));
  Op<LinearCall>::implement(m, "linear");
  Op<ConvolutionCall>::implement(m, "convolution");
}

}  // namespace intel_ext::ops
