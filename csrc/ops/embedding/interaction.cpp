// intel_ext::interaction: DLRM's first feature, followed by the dot products of all pairs.

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tril_indices.h>
#include <torch/library.h>

#include "cpu/embedding.h"
#include "cpu/table.h"
#include "ops/autograd/node.h"
#include "ops/twins.h"

namespace intel_ext::ops {
namespace {

constexpr const char* kInteraction = "intel_ext::interaction";

at::Tensor interaction_twin(at::TensorList features) {
  const int64_t count = features.size();
  const at::Tensor all = at::stack(features, 1);
  const at::Tensor pairs = at::tril_indices(count, count, -1, all.options().dtype(at::kLong));
  const at::Tensor products = all.bmm(all.transpose(1, 2)).flatten(1);
  return at::cat({features[0], products.index_select(1, pairs[0].mul(count).add(pairs[1]))}, 1);
}

}  // namespace

struct PairProducts : torch::autograd::Function<PairProducts> {
  static at::Tensor forward(AutogradContext* context, at::TensorList features) {
    const int64_t count = features.size(), samples = features[0].size(0),
                  width = features[0].size(1);
    const at::DimVector sizes = {samples, width + count * (count - 1) / 2};
    check_size(kInteraction, sizes, features[0].scalar_type());
    at::Tensor out = empty_result(sizes, features[0].scalar_type());
    variable_list kept;
    std::vector<cpu::Rows> rows;
    for (const at::Tensor& feature : features) {
      const at::Tensor& t =
          kept.emplace_back(feature.stride(1) == 1 ? feature : feature.contiguous());
      rows.push_back({t.const_data_ptr(), dtype_of(t), t.stride(0)});
    }
    kernels().interaction(
        {rows.data(), count, samples, width, {out.mutable_data_ptr(), dtype_of(out), sizes[1]}},
        threads());
    keep_gradients_undefined(context);
    context->save_for_backward(features.vec());
    return out;
  }

  // The products' gradients make a symmetric matrix with a diagonal of zeros, which multiplies the
  // features.
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const NodeScope scope;
    const variable_list features = context->get_saved_variables();
    if (!gradients[0].defined()) return variable_list(features.size());
    const at::Tensor all = at::stack(features, 1);
    const int64_t count = all.size(1), width = all.size(2);
    const at::ScalarType dtype = stock_dtype(all, all.scalar_type());
    const at::Tensor places = empty_result({count * count}, at::kLong);
    int64_t* place = places.mutable_data_ptr<int64_t>();
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t j = 0; j <= i; ++j)
        place[i * count + j] = place[j * count + i] = i == j ? 0 : 1 + i * (i - 1) / 2 + j;
    }
    const at::Tensor gradient = gradients[0].to(dtype);
    const at::Tensor matrices = at::constant_pad_nd(gradient.slice(1, width), {1, 0})
                                    .index_select(1, places)
                                    .unflatten(1, {count, count});
    variable_list results = matrices.bmm(all.to(dtype)).unbind(1);
    results[0] = results[0].add(gradient.slice(1, 0, width));
    return results;
  }
};

namespace {

at::Tensor interaction(at::TensorList given) {
  TORCH_CHECK(!given.empty(), kInteraction, ": expected at least one feature");
  // As stock's product and concatenation would, it computes in the widest dtype, or in autocast's.
  at::ScalarType dtype = given[0].scalar_type();
  for (const at::Tensor& t : given) {
    TORCH_CHECK(t.dim() == 2 && t.is_floating_point() && t.sym_sizes() == given[0].sym_sizes(),
                kInteraction,
                ": expected floating-point features of one shape, [batch, width], but got ",
                given[0].sym_sizes(), " and ", t.scalar_type(), " of shape ", t.sym_sizes());
    TORCH_CHECK(t.device() == given[0].device(), kInteraction,
                ": expected the features on one device, but got ", given[0].device(), " and ",
                t.device());
    dtype = c10::promoteTypes(dtype, t.scalar_type());
  }
  if (dtype != at::kDouble) dtype = autocast_dtype({given[0], given[0], {}}).value_or(dtype);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  variable_list features;
  for (const at::Tensor& t : given) features.push_back(t.to(dtype));
  return std::ranges::all_of(features, is_plain) ? PairProducts::apply(at::TensorList(features))
                                                 : interaction_twin(features);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(intel_ext, m) {
  m.def("interaction(Tensor[] features) -> Tensor", {at::Tag::pt2_compliant_tag});
  m.impl("interaction",
         torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(interaction)));
}

}  // namespace intel_ext::ops
