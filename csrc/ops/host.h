// What the CPU kernels need from torch: its dtypes, and tensors that they can read.
#pragma once

#include <ATen/record_function.h>

#include "cpu/isa.h"
#include "ops/calls.h"
#include "ops/emitter.h"
#include "runtime/threads.h"

// Shows in a profile which of our kernels ran.
#define INTEL_EXT_RECORD(kernel) \
  RECORD_FUNCTION("intel_ext::" kernel, c10::ArrayRef<const c10::IValue>())

namespace intel_ext::ops {

inline const cpu::Kernels& kernels() { return *cpu::active_target().kernels; }

inline bool has_kernels(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf;
}

// By the kernels or by a twin.
inline bool is_computable(at::ScalarType dtype) {
  return has_kernels(dtype) || dtype == at::kDouble;
}

INTEL_EXT_API bool is_within_storage(const at::Tensor& tensor);

// Whether it is a dense tensor with elements, in a dtype that has kernels, and with no transform,
// mode or forward-mode gradient that needs to see stock ops.
INTEL_EXT_API bool is_ordinary(const at::Tensor& tensor);
inline bool is_plain(const at::Tensor& tensor) { return is_ordinary(tensor) && tensor.is_cpu(); }

// The same of a contiguous tensor of int64, and of one that is boolean or else plain.
INTEL_EXT_API bool is_plain_index(const at::Tensor& tensor);
bool is_plain_mask(const at::Tensor& tensor);

// Undefined tensors do not count.
bool needs_gradient(at::TensorList tensors);

// Throws, in the name of `op`, unless a result of this shape could be allocated at all.
void check_size(const char* op, at::IntArrayRef sizes, at::ScalarType dtype);

// Whether the kernels can take every tensor and dtype of this layer. Throws if a tensor reaches
// past the end of its storage.
bool has_kernels(const char* op, const Layer& layer);

inline cpu::Dtype dtype_of(at::ScalarType dtype) {
  return dtype == at::kFloat      ? cpu::Dtype::f32
         : dtype == at::kBFloat16 ? cpu::Dtype::bf16
                                  : cpu::Dtype::f16;
}
inline at::ScalarType scalar_type_of(cpu::Dtype dtype) {
  return dtype == cpu::Dtype::f32    ? at::kFloat
         : dtype == cpu::Dtype::bf16 ? at::kBFloat16
                                     : at::kHalf;
}
inline cpu::Dtype dtype_of(const at::Tensor& tensor) { return dtype_of(tensor.scalar_type()); }

// A matrix whose rows have adjacent elements.
inline at::Tensor as_rows(const at::Tensor& tensor, Emitter& emit = Emitter::at_once()) {
  const at::Tensor rows = tensor.dim() == 2 ? tensor : tensor.reshape({-1, tensor.size(-1)});
  return emit.view_or_copy(rows.stride(1) == 1 ? rows : rows.contiguous(), tensor);
}

inline cpu::Rows rows_of(const at::Tensor& matrix) {
  return {matrix.const_data_ptr(), dtype_of(matrix), matrix.stride(0)};
}

}  // namespace intel_ext::ops
