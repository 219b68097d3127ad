// The arguments of the ops on many embedding tables, checked, and as the kernels read them.
#pragma once

#include <vector>

#include "cpu/embedding.h"
#include "ops/calls.h"

namespace intel_ext::ops {

inline constexpr const char* kMergedBags = "intel_ext::merged_embedding_bag";

// One table's bags: dense int64 tensors, with one offset for each bag.
struct Lookup {
  at::Tensor indices;
  at::Tensor offsets;
  bool mean;

  // For each index: its bag, and its weight in that bag.
  std::pair<at::Tensor, at::Tensor> memberships(at::ScalarType dtype) const;
};

// Throws unless the lists and shapes fit one another. Returns whether the kernels can take them.
bool check_tables(at::TensorList weights, at::TensorList indices, at::TensorList offsets,
                  at::IntArrayRef mean);

// Throws if an index or an offset is out of range.
std::vector<Lookup> checked_lookups(at::TensorList weights, at::TensorList indices,
                                    at::TensorList offsets, at::IntArrayRef mean,
                                    bool include_last_offset);

// `table` and `pooled` have dense rows.
cpu::Bags bags_of(const at::Tensor& table, const Lookup& lookup, const at::Tensor& pooled);

}  // namespace intel_ext::ops
