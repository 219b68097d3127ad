#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_addmm_activation_cpu_dispatch.h>
#include <ATen/ops/_native_multi_head_attention_cpu_dispatch.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_cpu_dispatch.h>
#include <ATen/ops/_softmax_cpu_dispatch.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/avg_pool2d_cpu_dispatch.h>
#include <ATen/ops/bernoulli_cpu_dispatch.h>
#include <ATen/ops/bmm_cpu_dispatch.h>
#include <ATen/ops/mean_cpu_dispatch.h>
#include <ATen/ops/mkldnn_rnn_layer_cpu_dispatch.h>
#include <ATen/ops/mm_cpu_dispatch.h>
#include <ATen/ops/mul_cpu_dispatch.h>
#include <ATen/ops/native_group_norm_cpu_dispatch.h>
#include <ATen/ops/native_layer_norm_cpu_dispatch.h>
#include <ATen/ops/sum_cpu_dispatch.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "overrides/kernels.h"
#include "overrides/overrides.h"

namespace intel_ext::overrides {
namespace {

c10::OperatorHandle aten_op(const std::string& name) {
  const c10::OperatorName parsed = torch::jit::parseName("aten::" + name);
  return c10::Dispatcher::singleton().findSchemaOrThrow(parsed.name.c_str(),
                                                        parsed.overload_name.c_str());
}

template <auto kOurs, auto kStock, Family kFamily = kStockOps>
struct Override;

template <auto kOurs, class Result, class... Args, Result (*kStock)(Args...), Family kFamily>
struct Override<kOurs, kStock, kFamily> {
  static auto ours(Args... args) {
    if constexpr (std::is_invocable_v<decltype(kOurs), Emitter&, Args...>) {
      return kOurs(Emitter::at_once(), args...);
    } else {
      return kOurs(args...);
    }
  }

  static Result call(Args... args) {
    if (is_live(kFamily)) {
      if (auto result = ours(args...)) return *std::move(result);
    }
    return kStock(args...);
  }

  static void install(torch::Library& m, const char* name) {
    // A kernel that another extension has put there stays.
    const auto present = aten_op(name).getComputedKernelForDispatchKey(c10::DispatchKey::CPU);
    if (present.debug().find("RegisterCPU") == std::string::npos) return;
    m.impl(name, TORCH_FN(call));
  }
};

std::optional<Triple> layer_norm_symint(const at::Tensor& input, c10::SymIntArrayRef shape,
                                        const OptionalTensor& weight, const OptionalTensor& bias,
                                        double epsilon) {
  return overrides::layer_norm(Emitter::at_once(), input, C10_AS_INTARRAYREF_SLOW(shape), weight,
                               bias, epsilon);
}

std::optional<Triple> group_norm_symint(const at::Tensor& input, const OptionalTensor& weight,
                                        const OptionalTensor& bias, c10::SymInt batch,
                                        c10::SymInt channels, c10::SymInt pixels, int64_t groups,
                                        double epsilon) {
  return overrides::group_norm(input, weight, bias,
                               {batch.expect_int(), channels.expect_int(), pixels.expect_int()},
                               groups, epsilon);
}

using Reduction = at::Tensor (*)(const at::Tensor&, at::OptionalIntArrayRef, bool,
                                 std::optional<at::ScalarType>);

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

// Being made of its stock op, it has that op's gradient, autocast rule and fake kernel.
struct Namesake final : c10::OperatorKernel {
  explicit Namesake(c10::OperatorHandle op)
      : stock(op), pools(op.operator_name().name == "aten::max_pool2d") {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const auto restore =
        c10::make_scope_exit([earlier = set_live(kStockOps)] { set_live(earlier); });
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
  bool pools;
};

// Has a trace of an optimized model record the namesake.
struct TraceNamesake final : c10::OperatorKernel {
  explicit TraceNamesake(const c10::OperatorHandle& op)
      : stock(op.getComputedKernelForDispatchKey(c10::DispatchKey::Tracer)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    if (!is_live(kStockOps)) return stock.callBoxed(op, keys, stack);
    const auto& [name, overload] = op.operator_name();
    c10::Dispatcher::singleton()
        .findSchemaOrThrow(("intel_ext::" + name.substr(6)).c_str(), overload.c_str())
        .callBoxed(stack);
  }

  c10::SafeKernelFunction stock;
};

}  // namespace

bool has_namesake(const c10::OperatorName& name) {
  const std::string text = c10::toString(name);
  return text.starts_with("aten::") &&
         std::ranges::count(kNamesakes, std::string_view(text).substr(6)) > 0;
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
  Override<layer_norm_symint, at::cpu::native_layer_norm_symint>::install(m, "native_layer_norm");
  Override<mean, static_cast<Reduction>(at::cpu::mean)>::install(m, "mean.dim");
  Override<mul, at::cpu::mul>::install(m, "mul.Tensor");
  Override<sum, static_cast<Reduction>(at::cpu::sum)>::install(m, "sum.dim_IntList");
  Override<avg_pool2d, at::cpu::avg_pool2d>::install(m, "avg_pool2d");
  Override<softmax, at::cpu::_softmax>::install(m, "_softmax");
  Override<group_norm_symint, at::cpu::native_group_norm_symint>::install(m, "native_group_norm");
  Override<bernoulli, static_cast<Bernoulli>(at::cpu::bernoulli_)>::install(m, "bernoulli_.float");
  Override<lstm_layer, at::cpu::mkldnn_rnn_layer, kLstm>::install(m, "mkldnn_rnn_layer");
}

TORCH_LIBRARY_IMPL(aten, Tracer, m) {
  Quiet quiet;
  for (const char* name : kNamesakes) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunctor(
                     std::make_unique<TraceNamesake>(aten_op(name))));
  }
}

TORCH_LIBRARY_FRAGMENT(intel_ext, m) {
  for (const char* name : kNamesakes) {
    const c10::OperatorHandle stock = aten_op(name);
    m.def(c10::toString(stock.schema()).substr(6).c_str(), {at::Tag::pt2_compliant_tag});
    m.impl(name, torch::dispatch(
                     c10::DispatchKey::CompositeImplicitAutograd,
                     torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Namesake>(stock))));
  }
}

}  // namespace intel_ext::overrides
