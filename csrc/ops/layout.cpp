#include "ops/layout.h"

#include <ATen/Context.h>
#include <ATen/DimVector.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/native/ConvUtils.h>
#include <ATen/ops/empty_like.h>
#include <c10/util/strides.h>

#include "cpu/table.h"
#include "ops/autograd/functions.h"
#include "ops/checks.h"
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

// Axes of one element may have any stride.
bool is_laid_out_as(const at::Tensor& t, at::IntArrayRef strides) {
  for (int64_t axis = 0; axis < t.dim(); ++axis) {
    if (t.size(axis) != 1 && t.stride(axis) != strides[axis]) return false;
  }
  return true;
}

at::Tensor transposed(const at::Tensor& from, at::Tensor to, int64_t rows, int64_t columns,
                      Emitter& emit) {
  const cpu::Transposition turn = {
      from.const_data_ptr(), to.mutable_data_ptr(), dtype_of(from), from.size(0), rows, columns};
  emit.launch([turn] { kernels().transpose(turn, threads()); });
  return to;
}

// Stock takes the operands of a 1-D convolution for images of one row.
bool row_is_channels_last(const at::Tensor& t) {
  const std::array<int64_t, 4> sizes = {t.size(0), t.size(1), 1, t.size(2)};
  const std::array<int64_t, 4> strides = {t.stride(0), t.stride(1), t.size(2) * t.stride(2),
                                          t.stride(2)};
  return c10::is_channels_last_strides_2d(at::IntArrayRef(sizes), at::IntArrayRef(strides));
}

int64_t pixels(const at::Tensor& tensor) { return c10::multiply_integers(tensor.sizes().slice(2)); }

}  // namespace

at::Tensor match_layout(const at::Tensor& input, const OptionalTensor& source,
                        const OptionalTensor& leader, Emitter& emit) {
  TORCH_CHECK(input.defined(), "intel_ext::match_layout: expected an input, but got None");
  // A leader that is broadcast along any axis but the batch has no say in the order of the axes.
  const bool led = given(leader) && leader->dim() == input.dim() && input.dim() > 1 &&
                   leader->sym_sizes().slice(1) == input.sym_sizes().slice(1);
  if (led && !leader->is_contiguous()) {
    if (leader->sym_strides() == input.sym_strides()) return input;
    emit.once();
    return at::empty_like(leader->expand_as(input), input.options()).copy_(input);
  }
  if (!led && given(source) && looks_channels_last(*source)) return input;
  if (!is_plain(input) || input.dim() <= 2) return emit.view_or_copy(input.contiguous(), input);
  if (input.requires_grad()) return emit.view_or_copy(channels_first_with_gradient(input), input);
  const at::AutoDispatchBelowADInplaceOrView not_a_view;
  return to_channels_first(input, emit);
}

bool weight_is_channels_last(const at::Tensor& weight) {
  return weight.dim() == 3 ? row_is_channels_last(weight) : looks_channels_last(weight);
}

bool stock_is_channels_last(const Operands& operands, const Geometry& geometry,
                            at::ScalarType compute) {
  const at::Tensor& weight = operands.weight;
  const at::Tensor input =
      operands.input.dim() == weight.dim() ? operands.input : operands.input.unsqueeze(0);
  // Stock makes a sequence contiguous first, which leaves the strides of one channel as they are.
  const bool is_asked_for =
      weight_is_channels_last(weight) ||
      (weight.dim() == 3 ? input.is_contiguous() && row_is_channels_last(input)
                         : looks_channels_last(input));
  if (!is_asked_for || weight.is_meta()) return is_asked_for;
  // Of the CPU's backends for images only NNPACK drops the layout, and oneDNN goes before it.
  const bool has_onednn = at::hasMKLDNN() && at::globalContext().userEnabledMkldnn();
  if (weight.dim() < 5 && weight.is_cpu() && has_onednn) return true;

  const ConvolutionShape s = convolution_shape(operands, geometry);
  // Stock pads the input by what the trailing side has more, and the backend sees that size.
  at::DimVector sizes(input.sizes());
  for (int64_t axis = 0; axis < s.axes; ++axis)
    sizes[axis + 2] += s.trailing[axis] - s.leading[axis];
  const at::Tensor element = weight.new_empty({}, weight.options().dtype(compute));
  const auto symbolic = [](at::IntArrayRef values) { return c10::fromIntArrayRefSlow(values); };
  const at::native::ConvBackend backend = at::native::select_conv_backend(
      element.expand(sizes), element.expand(weight.sizes()), {}, symbolic(s.stride),
      symbolic(s.leading), symbolic(s.dilation), geometry.transposed, symbolic(s.output_padding),
      geometry.groups, {});
  // The backend's rule also reads the dtype, and which operand is channels-last does not matter.
  const at::DimVector probe_sizes(std::max<int64_t>(4, weight.dim()), 2);
  const at::Tensor probe =
      element.new_empty_strided(probe_sizes, channels_last_strides(probe_sizes));
  return at::native::_determine_backend_memory_format(probe, probe, backend) !=
         at::MemoryFormat::Contiguous;
}

at::Tensor with_own_gradient_layout(const at::Tensor& weight) {
  if (!weight.requires_grad() || !weight.is_contiguous() || looks_channels_last(weight))
    return weight;
  return weight.flatten().view_as(weight);
}

bool is_dense_channels_last(const at::Tensor& tensor) {
  return is_laid_out_as(tensor, channels_last_strides(tensor.sizes()));
}

int64_t pixel_stride(const at::Tensor& t) {
  if (t.dim() < 3 || t.size(-1) < 2 || t.size(1) < 2 || t.stride(-1) < t.size(1)) return 0;
  at::DimVector whole(t.sizes());
  whole[1] = t.stride(-1);
  return is_laid_out_as(t, channels_last_strides(whole)) ? whole[1] : 0;
}

bool has_channels_last_strides(const at::Tensor& t) {
  return t.dim() == 4 && !t.is_contiguous() && is_dense_channels_last(t) && looks_channels_last(t);
}

at::Tensor empty_channels_last(at::IntArrayRef sizes, at::ScalarType dtype, Emitter& emit) {
  return emit.result(sizes, channels_last_strides(sizes), dtype);
}

at::Tensor to_channels_last(const at::Tensor& tensor, Emitter& emit) {
  if (is_dense_channels_last(tensor)) return tensor;
  at::Tensor result = empty_channels_last(tensor.sizes(), tensor.scalar_type(), emit);
  if (!tensor.is_contiguous() || !has_kernels(tensor.scalar_type()))
    return emit.view_or_copy(result.copy_(tensor), tensor);
  return transposed(tensor, std::move(result), tensor.size(1), pixels(tensor), emit);
}

at::Tensor to_channels_first(const at::Tensor& tensor, Emitter& emit) {
  const auto strides = c10::contiguous_strides(tensor.sizes());
  // With one pixel or one channel both layouts are the same bytes, but torch still reads the
  // strides to choose the layout of later results.
  if (tensor.is_contiguous()) {
    return tensor.strides().equals(strides) ? tensor : tensor.as_strided(tensor.sizes(), strides);
  }
  at::Tensor result = emit.result(tensor.sizes(), strides, tensor.scalar_type());
  if (!is_dense_channels_last(tensor) || !has_kernels(tensor.scalar_type()))
    return emit.view_or_copy(result.copy_(tensor), tensor);
  return transposed(tensor, std::move(result), pixels(tensor), tensor.size(1), emit);
}

}  // namespace intel_ext::ops
