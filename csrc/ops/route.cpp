#include "ops/route.h"

#include <algorithm>
#include <atomic>

#include "cpu/table.h"
#include "ops/amx.h"
#include "ops/host.h"
#include "ops/onednn.h"
#include "ops/proofs.h"
#include "ops/transposed.h"

namespace intel_ext::ops {
namespace {

std::atomic<std::optional<Route>> forced{std::nullopt};
std::atomic<bool> forced_int16{false}, is_tf32_allowed{false};

// Our drivers have no pairs of fp16 to give a tile.
bool onednn_has_amx(at::ScalarType dtype) { return dtype == at::kHalf && has_amx(dtype); }

// `onednn_fits` says whether oneDNN can take the shape at all.
Route choose(const Layer& layer, bool onednn_fits, bool onednn_wins) {
  const at::ScalarType dtype = layer.compute_dtype();
  uses_library_tile(cpu::Operands::bf16);  // which sets it up
  if (const auto route = forced.load()) {
    const bool runs = route != Route::onednn || (onednn_fits && onednn::computes_natively(dtype));
    return runs ? *route : Route::ours;
  }
  if (!layer.policy.auto_kernel || cpu::target_is_capped()) return Route::ours;
#if !defined(__x86_64__)
  // Our portable kernels are not tuned for Arm, and torch's are.
  return Route::stock;
#endif
  if (!onednn_wins || !onednn::computes_natively(dtype)) return Route::ours;
  return onednn_fits ? Route::onednn : Route::stock;
}

}  // namespace

Route linear_route(const Layer& layer) {
  return choose(layer, true, onednn_has_amx(layer.compute_dtype()));
}

bool has_faster_tile(cpu::Dtype compute) {
  return compute == cpu::Dtype::bf16 && kernels().native_bf16 &&
         uses_library_tile(cpu::Operands::bf16);
}

bool takes_products(at::ScalarType dtype) {
  return linear_route({{}, {}, {dtype, {}}}) == Route::ours;
}

// Rates are GFLOP/s of 3x3 layers on two Zen 4 cores, ours against oneDNN's, from
// benchmarks/layers.py.
Route convolution_route(const Layer& layer, const Geometry& g) {
  const at::Tensor& weight = layer.operands.weight;
  if (g.transposed && !has_phases(g.stride, g.dilation, weight.dim() - 2)) return Route::stock;
  const at::ScalarType dtype = layer.compute_dtype();
  cpu::Filter filter = {g.groups, weight.size(1),  weight.size(0) / g.groups,
                        1,        dtype_of(dtype), g.transposed || weight.dim() == 5};
  if (g.transposed) std::swap(filter.inputs, filter.outputs);
  bool onednn_wins;
  if (kernels().is_depthwise(filter)) {
    // That kernel multiplies in fp32. In bf16, groups of 4: 64 against 48; of 8: 66 against 86.
    onednn_wins = dtype == at::kBFloat16 && filter.inputs >= 8;
  } else {
    // Groups that leave half a vector empty. Groups of 3: 12 against 19; of 24: 98 against 93.
    onednn_wins = onednn_has_amx(dtype) || (g.groups > 1 && 2 * filter.outputs <= kernels().lanes);
  }
  const bool even_padding = g.padding.size() <= 2 || g.padding.slice(0, 2) == g.padding.slice(2);
  return choose(layer, weight.dim() == 4 && !g.transposed && even_padding, onednn_wins);
}

// Reading in place transposes the input and the result instead. On Zen 4 that costs BERT at 128
// tokens under 2%, but layers with 96 inputs or outputs 5 to 10%.
bool packs_linear_weight(const at::Tensor& weight, at::ScalarType compute) {
  if (weight.size(0) <= cpu::kFewOutputs && weight.size(1) >= 64 && weight.stride(1) == 1)
    return false;
  return weight.scalar_type() != compute || weight.stride(1) != 1 ||
         std::min(weight.size(0), weight.size(1)) < 256;
}

std::optional<cpu::Scaling> integer_scaling(cpu::Dtype operands, cpu::Dtype compute, bool is_kept) {
  if (compute == cpu::Dtype::f32 && !is_tf32_allowed.load()) return {};
  // Stock then rounds nothing but the result, which leaves no room for the error of integers.
  if (compute != cpu::Dtype::bf16 && operands == cpu::Dtype::f16) return {};
  if (has_faster_tile(compute)) return {};
  prove_quads();
  if (!forced.load()) return is_kept ? cpu::Scaling::kept : cpu::Scaling::each_call;
  return forced_int16.load() ? std::optional(cpu::Scaling::forced) : std::nullopt;
}

void allow_tf32(bool is_allowed) {
  is_tf32_allowed.store(is_allowed);
  ++route_changes();
}

void force_route(std::optional<Route> route, bool int16, bool library_tile) {
  force_library_tile(route ? std::optional(library_tile) : std::nullopt);
  forced.store(route);
  forced_int16.store(int16);
  ++route_changes();
}

std::atomic<int64_t>& route_changes() {
  static std::atomic<int64_t> count = 0;
  return count;
}

cpu::Method& last_method() {
  thread_local cpu::Method method = cpu::Method::none;
  return method;
}

}  // namespace intel_ext::ops
