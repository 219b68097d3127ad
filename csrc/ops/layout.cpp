#include "ops/layout.h"

#include <ATen/DimVector.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_like.h>
#include <c10/util/strides.h>

#include "ops/autograd/functions.h"
#include "ops/checks.h"
#include "ops/host.h"
#include "ops/memory.h"
#include "ops/steps.h"

namespace intel_ext::ops {
namespace {

at::DimVector channels_last_strides(at::IntArrayRef sizes) {
  at::DimVector strides(sizes.size(), 1);
  int64_t stride = sizes[1];
  for (size_t axis = sizes.size() - 1; axis > 1; --axis) {
    strides[axis] = stride;
    // A shape that overflows is refused when it is allocated.
    (void)__builtin_mul_overflow(stride, sizes[axis], &stride);
  }
  strides[0] = stride;
  return strides;
}

at::Tensor transposed(const at::Tensor& from, at::Tensor to, int64_t rows, int64_t columns) {
  launch({cpu::Transposition{from.const_data_ptr(), to.mutable_data_ptr(), dtype_of(from),
                             from.size(0), rows, columns}});
  return to;
}

int64_t pixels(const at::Tensor& tensor) { return c10::multiply_integers(tensor.sizes().slice(2)); }

}  // namespace

at::Tensor match_layout(const at::Tensor& input, const OptionalTensor& source,
                        const OptionalTensor& leader) {
  TORCH_CHECK(input.defined(), "intel_ext::match_layout: expected an input, but got None");
  // A leader that is broadcast along any axis but the batch has no say in the order of the axes.
  const bool led = given(leader) && leader->dim() == input.dim() && input.dim() > 1 &&
                   leader->sym_sizes().slice(1) == input.sym_sizes().slice(1);
  if (led && !leader->is_contiguous()) {
    if (leader->sym_strides() == input.sym_strides()) return input;
    return at::empty_like(leader->expand_as(input), input.options()).copy_(input);
  }
  if (!led && given(source) && looks_channels_last(*source)) return input;
  if (!is_plain(input) || input.dim() <= 2) return input.contiguous();
  if (input.requires_grad()) return channels_first_with_gradient(input);
  const at::AutoDispatchBelowADInplaceOrView not_a_view;
  return to_channels_first(input);
}

bool is_dense_channels_last(const at::Tensor& tensor) {
  const at::DimVector strides = channels_last_strides(tensor.sizes());
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    if (tensor.size(axis) != 1 && tensor.stride(axis) != strides[axis]) return false;
  }
  return true;
}

at::Tensor empty_channels_last(at::IntArrayRef sizes, at::ScalarType dtype) {
  return empty_result(sizes, channels_last_strides(sizes), dtype);
}

at::Tensor to_channels_last(const at::Tensor& tensor) {
  if (is_dense_channels_last(tensor)) return tensor;
  at::Tensor result = empty_channels_last(tensor.sizes(), tensor.scalar_type());
  if (!tensor.is_contiguous() || !has_kernels(tensor.scalar_type())) return result.copy_(tensor);
  return transposed(tensor, std::move(result), tensor.size(1), pixels(tensor));
}

at::Tensor to_channels_first(const at::Tensor& tensor) {
  const auto strides = c10::contiguous_strides(tensor.sizes());
  // With one pixel or one channel both layouts are the same bytes, but torch still reads the
  // strides to choose the layout of later results.
  if (tensor.is_contiguous()) {
    return tensor.strides().equals(strides) ? tensor : tensor.as_strided(tensor.sizes(), strides);
  }
  at::Tensor result = empty_result(tensor.sizes(), strides, tensor.scalar_type());
  if (!is_dense_channels_last(tensor) || !has_kernels(tensor.scalar_type()))
    return result.copy_(tensor);
  return transposed(tensor, std::move(result), pixels(tensor), tensor.size(1));
}

}  // namespace intel_ext::ops
