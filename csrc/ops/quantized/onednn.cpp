// oneDNN's int8 products, for AMX. Rounding and the epilogue stay ours.

#include "ops/onednn.h"

#include "ops/layout.h"
#include "ops/quantized/call.h"
#include "runtime/weight_cache.h"

namespace intel_ext::ops::onednn {

at::Tensor integer_sums(const at::Tensor& bytes, int64_t zero, const QuantizedWeight& w,
                        const ConvolutionShape* s) {
  const at::Tensor ones = w.scale.new_ones(w.shape[0]),
                   zeros = ones.new_zeros(w.shape[0], at::kLong);
  const c10::IValue none, no_scalars = c10::List<std::optional<at::Scalar>>();
  const Form form = {.kind = Form::Kind::onednn,
                     .dtype = at::kChar,
                     .groups = w.groups,
                     .sizes = {w.shape[0], w.length()}};
  if (!s) {
    const at::Tensor packed = prepared_weight(w.levels, form, true, [&] {
      return call("onednn::qlinear_prepack", {plain_levels(w), bytes.sizes()}).toTensor();
    });
    return call("onednn::qlinear_pointwise", {bytes.contiguous(), 1.0, zero, packed, ones, zeros,
                                              none, 1.0, 0, at::kFloat, "none", no_scalars, ""})
        .toTensor()
        .contiguous();
  }
  const at::IntArrayRef stride = s->stride, padding = s->leading, dilation = s->dilation;
  const at::Tensor packed = prepared_weight(w.levels, form, true, [&] {
    return call("onednn::qconv_prepack", {plain_levels(w), ones, 1.0, zero, stride, padding,
                                          dilation, w.groups, bytes.sizes()})
        .toTensor();
  });
  return to_channels_last(call("onednn::qconv_pointwise",
                               {bytes, 1.0, zero, packed, ones, zeros, none, stride, padding,
                                dilation, w.groups, 1.0, 0, at::kFloat, "none", no_scalars, ""})
                              .toTensor());
}

}  // namespace intel_ext::ops::onednn
