#include "ops/embedding/bags.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/repeat_interleave.h>

#include "ops/host.h"

namespace intel_ext::ops {

std::pair<at::Tensor, at::Tensor> Lookup::memberships(at::ScalarType dtype) const {
  const at::Tensor sizes = offsets.diff(1, 0, {}, offsets.new_full({1}, indices.numel()));
  const at::Tensor bags = at::repeat_interleave(sizes, std::optional(indices.numel()));
  const at::Tensor counts = sizes.index_select(0, bags).to(dtype).unsqueeze(1);
  return {bags, mean ? counts.reciprocal() : counts.fill_(1)};
}

bool check_tables(at::TensorList weights, at::TensorList indices, at::TensorList offsets,
                  at::IntArrayRef mean) {
  const size_t count = weights.size();
  TORCH_CHECK(
      count > 0 && indices.size() == count && offsets.size() == count && mean.size() == count,
      kMergedBags, ": expected indices, offsets and a mode for each of ", count,
      " tables, at least one, but got ", indices.size(), ", ", offsets.size(), " and ",
      mean.size());
  bool plain = true;
  for (size_t i = 0; i < count; ++i) {
    const at::Tensor& weight = weights[i];
    TORCH_CHECK(weight.dim() == 2 && weight.is_floating_point(), kMergedBags, ": expected table ",
                i, " to be a floating-point matrix, but got ", weight.scalar_type(), " of shape ",
                weight.sym_sizes());
    for (const auto& [name, t] : {std::pair{"indices", &indices[i]}, {"offsets", &offsets[i]}}) {
      TORCH_CHECK(t->dim() == 1 &&
                      (t->scalar_type() == at::kLong || t->scalar_type() == at::kInt) &&
                      t->layout() == at::kStrided,
                  kMergedBags, ": expected the ", name, " of table ", i,
                  " to be a vector of int32 or int64, but got ", t->scalar_type(), " of shape ",
                  t->sym_sizes());
      TORCH_CHECK(t->device() == weight.device(), kMergedBags, ": expected the ", name,
                  " of table ", i, " on its device, ", weight.device(), ", but got ", t->device());
      plain = plain && !at::isTensorSubclassLike(*t) && is_within_storage(*t);
    }
    plain = plain && is_plain(weight) && weight.is_contiguous();
  }
  return plain;
}

std::vector<Lookup> checked_lookups(at::TensorList weights, at::TensorList indices,
                                    at::TensorList offsets, at::IntArrayRef mean,
                                    bool include_last_offset) {
  const auto dense = [](const at::Tensor& t) {
    return t.scalar_type() == at::kLong && t.is_contiguous() ? t : t.to(at::kLong).contiguous();
  };
  std::vector<Lookup> lookups;
  lookups.reserve(weights.size());
  for (size_t table = 0; table < weights.size(); ++table) {
    Lookup& l = lookups.emplace_back(
        Lookup{dense(indices[table]), dense(offsets[table]), mean[table] != 0});
    const at::Tensor index_values = l.indices.is_cpu() ? l.indices : l.indices.cpu();
    const at::Tensor offset_values = l.offsets.is_cpu() ? l.offsets : l.offsets.cpu();
    const int64_t* offset = offset_values.const_data_ptr<int64_t>();
    const int64_t bags = l.offsets.numel(), rows = weights[table].size(0);
    int64_t count = l.indices.numel();
    for (int64_t i = 0; i < bags; ++i) {
      TORCH_CHECK_INDEX(i == 0 ? offset[i] == 0 : offset[i - 1] <= offset[i] && offset[i] <= count,
                        kMergedBags, ": the offsets of table ", table,
                        " must start at 0 and rise to at most ", count, ", but offset ", i, " is ",
                        offset[i]);
    }
    TORCH_CHECK(bags > 0 || !include_last_offset, kMergedBags, ": table ", table,
                " has no last offset");
    if (include_last_offset || bags == 0) {
      l.indices = l.indices.slice(0, 0, count = bags ? offset[bags - 1] : 0);
      l.offsets = l.offsets.slice(0, 0, -1);
    }
    const int64_t* index = index_values.const_data_ptr<int64_t>();
    for (int64_t i = 0; i < count; ++i) {
      TORCH_CHECK_INDEX(0 <= index[i] && index[i] < rows, kMergedBags, ": index ", index[i],
                        ", at position ", i, ", is out of range for table ", table, ", which has ",
                        rows, " rows");
    }
  }
  return lookups;
}

cpu::Bags bags_of(const at::Tensor& table, const Lookup& l, const at::Tensor& pooled) {
  const auto rows = [](const at::Tensor& t) {
    return cpu::MutableRows{const_cast<void*>(t.const_data_ptr()), dtype_of(t), t.size(1)};
  };
  return {rows(table),
          table.size(1),
          l.indices.const_data_ptr<int64_t>(),
          l.indices.numel(),
          l.offsets.const_data_ptr<int64_t>(),
          l.offsets.numel(),
          l.mean,
          rows(pooled)};
}

}  // namespace intel_ext::ops
