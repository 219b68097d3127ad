// Installs the overrides, and defines the namesakes by which TorchScript reaches them.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_addmm_activation_cpu_dispatch.h>
#include <ATen/ops/_native_multi_head_attention_cpu_dispatch.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward_cpu_dispatch.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_cpu_dispatch.h>
#include <ATen/ops/_softmax_cpu_dispatch.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/avg_pool2d_cpu_dispatch.h>
#include <ATen/ops/bernoulli_cpu_dispatch.h>
#include <ATen/ops/bmm_cpu_dispatch.h>
#include <ATen/ops/cross_entropy_loss_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/dropout_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/gru_cell_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/gru_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/lstm_cell_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/lstm_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/mean_cpu_dispatch.h>
#include <ATen/ops/mm_cpu_dispatch.h>
#include <ATen/ops/mul_cpu_dispatch.h>
#include <ATen/ops/native_group_norm_cpu_dispatch.h>
#include <ATen/ops/native_layer_norm_backward_cpu_dispatch.h>
#include <ATen/ops/native_layer_norm_cpu_dispatch.h>
#include <ATen/ops/scaled_dot_product_attention_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/sum_cpu_dispatch.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "ops/as_written.h"
#include "overrides/kernels.h"
#include "overrides/overrides.h"

namespace intel_ext::overrides {
namespace {

c10::OperatorHandle aten_op(const std::string& name) {
  const c10::OperatorName parsed = torch::jit::parseName("aten::" + name);
  return c10::Dispatcher::singleton().findSchemaOrThrow(parsed.name.c_str(),
                                                        parsed.overload_name.c_str());
}

template <auto kOurs, auto kStock, bool kIsComposite = false, Family kFamily = kStockOps>
struct Override;

template <auto kOurs, auto kStock, Family kFamily = kStockOps>
using Composite = Override<kOurs, kStock, true, kFamily>;

template <auto kOurs, class Result, class... Args, Result (*kStock)(Args...), bool kIsComposite,
          Family kFamily>
struct Override<kOurs, kStock, kIsComposite, kFamily> {
  static auto ours(Args... args) {
    if constexpr (std::is_invocable_v<decltype(kOurs), Emitter&, Args...>) {
      return kOurs(Emitter::at_once(), args...);
    } else {
      return kOurs(args...);
    }
  }

  static Result call(Args... args) {
    if (kIsComposite ? is_live_above_autograd(kFamily) : is_live(kFamily)) {
      if (auto result = ours(args...)) return *std::move(result);
    }
    return kStock(args...);
  }

  static void install(torch::Library& m, const char* name) {
    // A kernel that another extension has put there stays.
    const auto present = aten_op(name).getComputedKernelForDispatchKey(c10::DispatchKey::CPU);
    if (present.debug().find(kIsComposite ? "RegisterCompositeImplicit" : "RegisterCPU") ==
        std::string::npos)
      return;
    m.impl(name, TORCH_FN(call));
  }
};

using Reduction = at::Tensor (*)(const at::Tensor&, at::OptionalIntArrayRef, bool,
                                 std::optional<at::ScalarType>);

// Picks the overload of `stock` that has our function's arguments.
template <class Result, class... Args>
constexpr auto like(std::optional<Result> (*)(Args...),
                    std::type_identity_t<Result (*)(Args...)> stock) {
  return stock;
}

using Bernoulli = at::Tensor& (*)(at::Tensor&, double, std::optional<at::Generator>);

constexpr const char* kNamesakes[] = {"_native_multi_head_attention",
                                      "_transformer_encoder_layer_fwd",
                                      "adaptive_avg_pool2d",
                                      "addmm",
                                      "avg_pool2d",
                                      "bmm",
                                      "group_norm",
                                      "layer_norm",
                                      "matmul",
                                      "max_pool2d",
                                      "mean.dim",
                                      "mm",
                                      "scaled_dot_product_attention",
                                      "softmax.int"};
// Each of these has a second namesake, which ends in the dtype that it multiplies in.
constexpr const char* kRecurrentNamesakes[] = {"lstm.input", "lstm.data", "gru.input", "gru.data"};
constexpr const char* kWithDtype = "_dtype";

// Being made of its stock op, it has that op's gradient, autocast rule and fake kernel.
struct Namesake final : c10::OperatorKernel {
  explicit Namesake(c10::OperatorHandle op, bool takes_dtype = false)
      : stock(op), pools(op.operator_name().name == "aten::max_pool2d"), takes_dtype(takes_dtype) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const at::ScalarType dtype = takes_dtype ? torch::jit::pop(*stack).toScalarType() : at::kFloat;
    const int families = kStockOps | kRecurrent |
                         (dtype == at::kBFloat16 ? kInBfloat16
                          : dtype == at::kHalf   ? kInHalf
                                                 : 0);
    const auto restore =
        c10::make_scope_exit([earlier = set_live(families)] { set_live(earlier); });
    if (!pools || !pool_without_indices(*stack)) stock.callBoxed(stack);
  }

  // At the CPU key stock has only the pool that also returns indices, so it is replaced up here.
  static bool pool_without_indices(torch::jit::Stack& stack) {
    const auto a = torch::jit::last(stack, 6);
    const at::Tensor& input = a[0].toTensor();
    if (!input.defined() || at::isTensorSubclassLike(input) || input._fw_grad(0).defined() ||
        (input.requires_grad() && at::GradMode::is_enabled())) {
      return false;
    }
    OptionalTensor result =
        overrides::max_pool2d(Emitter::at_once(), input, a[1].toDimVector(), a[2].toDimVector(),
                              a[3].toDimVector(), a[4].toDimVector(), a[5].toBool());
    if (!result) return false;
    torch::jit::drop(stack, 6);
    stack.emplace_back(*std::move(result));
    return true;
  }

  c10::OperatorHandle stock;
  bool pools, takes_dtype;
};

// Has a trace of an optimized model record the namesake.
struct TraceNamesake final : c10::OperatorKernel {
  TraceNamesake(const c10::OperatorHandle& op, Family family)
      : stock(op.getComputedKernelForDispatchKey(c10::DispatchKey::Tracer)), family(family) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    if (!is_live(family)) return stock.callBoxed(op, keys, stack);
    auto [name, overload] = op.operator_name();
    if (family == kRecurrent && live_dtype() && !ops::autocast_is_turned_off(at::kCPU)) {
      overload += kWithDtype;
      stack->emplace_back(*live_dtype());
    }
    c10::Dispatcher::singleton()
        .findSchemaOrThrow(("intel_ext::" + name.substr(6)).c_str(), overload.c_str())
        .callBoxed(stack);
  }

  c10::SafeKernelFunction stock;
  Family family;
};

}  // namespace

bool has_namesake(const c10::OperatorName& name) {
  const std::string text = c10::toString(name);
  const auto is_among = [&](const auto& names) {
    return std::ranges::count(names, std::string_view(text).substr(6)) > 0;
  };
  return text.starts_with("aten::") && (is_among(kNamesakes) || is_among(kRecurrentNamesakes));
}

TORCH_LIBRARY_IMPL(aten, CPU, m) {
  Quiet quiet;
  Override<mm, at::cpu::mm>::install(m, "mm");
  Override<bmm, at::cpu::bmm>::install(m, "bmm");
  Override<addmm, at::cpu::addmm>::install(m, "addmm");
  Override<addmm_activation, at::cpu::_addmm_activation>::install(m, "_addmm_activation");
  Override<attention, at::cpu::_scaled_dot_product_flash_attention_for_cpu>::install(
      m, "_scaled_dot_product_flash_attention_for_cpu");
  Override<multi_head_attention, at::cpu::_native_multi_head_attention>::install(
      m, "_native_multi_head_attention");
  Override<layer_norm, at::cpu::native_layer_norm_symint>::install(m, "native_layer_norm");
  Override<mean, static_cast<Reduction>(at::cpu::mean)>::install(m, "mean.dim");
  Override<mul, at::cpu::mul>::install(m, "mul.Tensor");
  Override<sum, static_cast<Reduction>(at::cpu::sum)>::install(m, "sum.dim_IntList");
  Override<avg_pool2d, at::cpu::avg_pool2d>::install(m, "avg_pool2d");
  Override<softmax, at::cpu::_softmax>::install(m, "_softmax");
  Override<group_norm, at::cpu::native_group_norm_symint>::install(m, "native_group_norm");
  Override<bernoulli, static_cast<Bernoulli>(at::cpu::bernoulli_)>::install(m, "bernoulli_.float");
  Override<layer_norm_gradients, at::cpu::native_layer_norm_backward_symint>::install(
      m, "native_layer_norm_backward");
  Override<attention_gradients, at::cpu::_scaled_dot_product_flash_attention_for_cpu_backward>::
      install(m, "_scaled_dot_product_flash_attention_for_cpu_backward");
}

// At stock's own key. A kernel at any other would change how torch's compiler decomposes these ops.
TORCH_LIBRARY_IMPL(aten, CompositeImplicitAutograd, m) {
  namespace stock = at::compositeimplicitautograd;
  Quiet quiet;
  Composite<dropout, stock::dropout>::install(m, "dropout");
  Composite<attention_with_dropout, stock::scaled_dot_product_attention>::install(
      m, "scaled_dot_product_attention");
  Composite<cross_entropy, stock::cross_entropy_loss_symint>::install(m, "cross_entropy_loss");
  Composite<lstm, like(lstm, stock::lstm), kRecurrent>::install(m, "lstm.input");
  Composite<packed_lstm, like(packed_lstm, stock::lstm), kRecurrent>::install(m, "lstm.data");
  Composite<gru, like(gru, stock::gru), kRecurrent>::install(m, "gru.input");
  Composite<packed_gru, like(packed_gru, stock::gru), kRecurrent>::install(m, "gru.data");
  Composite<lstm_cell, stock::lstm_cell, kRecurrent>::install(m, "lstm_cell");
  Composite<gru_cell, stock::gru_cell, kRecurrent>::install(m, "gru_cell");
}

TORCH_LIBRARY_IMPL(aten, Tracer, m) {
  Quiet quiet;
  const auto install = [&](const char* name, Family family) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunctor(
                     std::make_unique<TraceNamesake>(aten_op(name), family)));
  };
  for (const char* name : kNamesakes) install(name, kStockOps);
  for (const char* name : kRecurrentNamesakes) install(name, kRecurrent);
}

TORCH_LIBRARY_FRAGMENT(intel_ext, m) {
  const auto define = [&](std::string name, bool takes_dtype) {
    const c10::OperatorHandle stock = aten_op(name);
    std::string schema = c10::toString(stock.schema()).substr(6 + name.size());
    if (takes_dtype) name += kWithDtype, schema.insert(schema.find(") ->"), ", ScalarType dtype");
    m.def((name + schema).c_str(), {at::Tag::pt2_compliant_tag});
    m.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd,
                                         torch::CppFunction::makeFromBoxedFunctor(
                                             std::make_unique<Namesake>(stock, takes_dtype))));
  };
  for (const char* name : kNamesakes) define(name, false);
  for (const char* name : kRecurrentNamesakes) define(name, false), define(name, true);
}

}  // namespace intel_ext::overrides
