// intel_ext::merged_embedding_bag, its gradient, and the step of SGD that needs none.

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_unique.h>
#include <ATen/ops/embedding_bag.h>
#include <torch/library.h>

#include <set>

#include "cpu/table.h"
#include "ops/autograd/node.h"
#include "ops/embedding/bags.h"

namespace intel_ext::ops {
namespace {

std::vector<at::Tensor> sum_bags(at::TensorList weights, const std::vector<Lookup>& lookups) {
  std::vector<at::Tensor> results;
  std::vector<cpu::Bags> bags;
  for (size_t i = 0; i < weights.size(); ++i) {
    const at::DimVector sizes = {lookups[i].offsets.numel(), weights[i].size(1)};
    check_size(kMergedBags, sizes, weights[i].scalar_type());
    bags.push_back(bags_of(weights[i], lookups[i],
                           results.emplace_back(empty_result(sizes, weights[i].scalar_type()))));
  }
  kernels().sum_bags(bags.data(), bags.size(), threads());
  return results;
}

// A row for each index.
at::Tensor row_gradients(const Lookup& lookup, const at::Tensor& gradient) {
  const auto [bags, weights] = lookup.memberships(gradient.scalar_type());
  const at::Tensor rows = gradient.index_select(0, bags);
  return lookup.mean ? rows.mul(weights) : rows;
}

struct BagState : NodeState {
  std::vector<int64_t> mean;
  std::vector<int64_t> rows;
  bool sparse;
};

}  // namespace

struct MergedBags : torch::autograd::Function<MergedBags> {
  static variable_list forward(AutogradContext* context, at::TensorList weights,
                               const std::vector<Lookup>* lookups, bool sparse) {
    const NodeScope scope;
    BagState& s = NodeState::make<BagState>(context, {});
    s.sparse = sparse;
    variable_list saved, results = sum_bags(weights, *lookups), frozen;
    for (size_t i = 0; i < weights.size(); ++i) {
      s.mean.push_back((*lookups)[i].mean);
      s.rows.push_back(weights[i].size(0));
      saved.insert(saved.end(), {(*lookups)[i].indices, (*lookups)[i].offsets});
      if (!weights[i].requires_grad()) frozen.push_back(results[i]);
    }
    context->save_for_backward(saved);
    context->mark_non_differentiable(frozen);
    keep_gradients_undefined(context);
    return results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const NodeScope scope;
    const BagState& s = NodeState::of<BagState>(context);
    const variable_list saved = context->get_saved_variables();
    variable_list results(gradients.size() + 2), kept;
    std::vector<cpu::Bags> bags;
    for (size_t i = 0; i < gradients.size(); ++i) {
      const at::Tensor& gradient = gradients[i];
      if (!gradient.defined() || !context->needs_input_grad(i)) continue;
      const at::DimVector sizes = {s.rows[i], gradient.size(1)};
      // Checked again, since a write through `.data` changes no version.
      const Lookup lookup = checked_lookups({gradient.new_empty({s.rows[i], 0})}, {saved[2 * i]},
                                            {saved[2 * i + 1]}, {s.mean[i]}, false)[0];
      if (s.sparse) {
        results[i] = at::_sparse_coo_tensor_unsafe(lookup.indices.unsqueeze(0),
                                                   row_gradients(lookup, gradient), sizes);
      } else if (is_first_order(gradient)) {
        results[i] = empty_result(sizes, at::kFloat).zero_();
        kept.insert(kept.end(), {lookup.indices, lookup.offsets, gradient.contiguous()});
        bags.push_back(bags_of(results[i], lookup, kept.back()));
      } else {
        results[i] =
            gradient.new_zeros(sizes).index_add(0, lookup.indices, row_gradients(lookup, gradient));
      }
    }
    if (!bags.empty()) kernels().spread_bags(bags.data(), bags.size(), 1, threads());
    return results;
  }
};

namespace {

std::vector<at::Tensor> merged_embedding_bag(at::TensorList weights, at::TensorList indices,
                                             at::TensorList offsets, at::IntArrayRef mean,
                                             bool include_last_offset, bool sparse) {
  if (!check_tables(weights, indices, offsets, mean)) {
    std::vector<at::Tensor> results;
    for (size_t i = 0; i < weights.size(); ++i) {
      results.push_back(
          std::get<0>(at::embedding_bag(weights[i], indices[i], offsets[i], false, mean[i] != 0,
                                        sparse, {}, include_last_offset)));
    }
    return results;
  }
  const std::vector<Lookup> lookups =
      checked_lookups(weights, indices, offsets, mean, include_last_offset);
  const bool needs_gradient =
      at::GradMode::is_enabled() && std::ranges::any_of(weights, &at::Tensor::requires_grad);
  return needs_gradient ? MergedBags::apply(weights, &lookups, sparse) : sum_bags(weights, lookups);
}

void sgd_step(at::TensorList weights, at::TensorList gradients, at::TensorList indices,
              at::TensorList offsets, at::IntArrayRef mean, bool include_last_offset, double rate) {
  bool plain = check_tables(weights, indices, offsets, mean);
  const std::vector<Lookup> lookups =
      checked_lookups(weights, indices, offsets, mean, include_last_offset);
  TORCH_CHECK(gradients.size() == weights.size(), kMergedBags,
              ": expected a gradient for each table");
  std::set<const void*> storages;
  for (size_t i = 0; i < weights.size(); ++i) {
    const at::DimVector sizes = {lookups[i].offsets.numel(), weights[i].size(1)};
    TORCH_CHECK(gradients[i].sizes() == at::IntArrayRef(sizes), kMergedBags,
                ": expected the gradient of table ", i, " to have shape ", at::IntArrayRef(sizes),
                ", but got ", gradients[i].sizes());
    // Two threads must not write to tables that are one.
    plain = plain && weights[i].scalar_type() == at::kFloat && is_plain(gradients[i]) &&
            storages.insert(weights[i].storage().data()).second;
  }
  std::vector<at::Tensor> kept;
  std::vector<cpu::Bags> bags;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (plain) {
      weights[i].mutable_data_ptr();  // which tells whatever watches it
      bags.push_back(bags_of(weights[i], lookups[i], kept.emplace_back(gradients[i].contiguous())));
    } else {
      // Each row is rounded once, or a low-precision one would lose every small step.
      const at::ScalarType wide = c10::promoteTypes(weights[i].scalar_type(), at::kFloat);
      const auto [rows, places] = at::_unique(lookups[i].indices, true, true);
      at::Tensor values = weights[i].index_select(0, rows).to(wide);
      values.index_add_(0, places, row_gradients(lookups[i], gradients[i].to(wide)), -rate);
      weights[i].index_copy_(0, rows, values.to(weights[i].scalar_type()));
    }
  }
  if (plain) kernels().spread_bags(bags.data(), bags.size(), -rate, threads());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(intel_ext, m) {
  using c10::DispatchKey;
  m.def(
      "merged_embedding_bag(Tensor[] weights, Tensor[] indices, Tensor[] offsets, int[] mean, "
      "bool include_last_offset=False, bool sparse=False) -> Tensor[]",
      {at::Tag::pt2_compliant_tag});
  m.impl("merged_embedding_bag",
         torch::dispatch(DispatchKey::CompositeImplicitAutograd, TORCH_FN(merged_embedding_bag)));
  m.def(
      "merged_embedding_bag_sgd_(Tensor(a!)[] weights, Tensor[] gradients, Tensor[] indices, "
      "Tensor[] offsets, int[] mean, bool include_last_offset, float lr) -> ()",
      {at::Tag::pt2_compliant_tag});
  m.impl("merged_embedding_bag_sgd_",
         torch::dispatch(DispatchKey::CompositeExplicitAutograd, TORCH_FN(sgd_step)));
  m.impl("merged_embedding_bag_sgd_",
         torch::dispatch(DispatchKey::Meta, [](at::TensorList, at::TensorList, at::TensorList,
                                               at::TensorList, at::IntArrayRef, bool, double) {}));
}

}  // namespace intel_ext::ops
