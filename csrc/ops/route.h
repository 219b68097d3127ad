// Which code computes a layer's sums on the CPU. Our epilogue follows on every route.
#pragma once

#include <atomic>

#include "cpu/kernels.h"
#include "ops/checks.h"

namespace intel_ext::ops {

enum class Route {
  ours,
  onednn,  // on a weight that is reordered once
  stock,   // torch's own op, in channels-last
};

// Neither depends on the input, so that a weight never needs two packed forms.
INTEL_EXT_API Route linear_route(const Layer& layer);
INTEL_EXT_API Route convolution_route(const Layer& layer, const Geometry& geometry);

// Whether our kernels should take the matrix products of stock ops in this dtype.
bool takes_products(at::ScalarType dtype);

// Whether our linear kernel is better off with a packed copy than with the weight where it lies.
INTEL_EXT_API bool packs_linear_weight(const at::Tensor& weight, at::ScalarType compute);

// For tests and benchmarks: take this route wherever it can run, or choose again if there is none.
// Our kernels then multiply 16-bit integers wherever they can if `int16`, and otherwise nowhere.
// The same goes for the tile of amx.h.
INTEL_EXT_API void force_route(std::optional<Route> route, bool int16 = false,
                               bool library_tile = false);

// What the kernels' cost model may assume of 16-bit integers, or nothing if they are ruled out.
// `operands` is the dtype that the weight comes in.
std::optional<cpu::Scaling> integer_scaling(cpu::Dtype operands, cpu::Dtype compute, bool is_kept);

// Whether fp32 layers may be as exact as TF32, which integers are.
INTEL_EXT_API void allow_tf32(bool is_allowed);

// Counts the times that these have changed the routes, or a test has had the CPU play a device.
std::atomic<int64_t>& route_changes();

// How this thread's last convolution or linear layer made its sums.
INTEL_EXT_API cpu::Method& last_method();

// Whether AMX makes direct products in this dtype faster than Winograd's or integers' would be.
bool has_faster_tile(cpu::Dtype compute);

}  // namespace intel_ext::ops
