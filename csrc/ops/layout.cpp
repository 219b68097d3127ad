#include "ops/layout.h"

#include <ATen/DimVector.h>
#include <c10/util/strides.h>

#include "ops/host.h"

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
  kernels().transpose(
      {from.const_data_ptr(), to.mutable_data_ptr(), dtype_of(from), from.size(0), rows, columns},
      threads());
  return to;
}

int64_t pixels(const at::Tensor& tensor) { return c10::multiply_integers(tensor.sizes().slice(2)); }

}  // namespace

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
  if (!tensor.is_contiguous()) return result.copy_(tensor);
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
  if (!is_dense_channels_last(tensor)) return result.copy_(tensor);
  return transposed(tensor, std::move(result), pixels(tensor), tensor.size(1));
}

}  // namespace intel_ext::ops
