#include "ops/autograd/layer_gradients.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/threshold_backward.h>
#include <c10/core/GradMode.h>

#include <numeric>

#include "cpu/gradients.h"
#include "cpu/table.h"
#include "ops/bound_epilogue.h"
#include "ops/cpu_ops.h"
#include "ops/host.h"
#include "ops/layout.h"
#include "ops/packed_layer.h"
#include "ops/route.h"
#include "ops/transposed.h"
#include "ops/twins.h"
#include "runtime/memory.h"

namespace intel_ext::ops {
namespace {

// A long sum with a small result is cut into pieces for the threads, of at least this length.
constexpr int64_t kShortestPiece = 768;
// The result is shared out in blocks of about this many elements.
constexpr int64_t kBlockElements = 1 << 18;

at::Tensor multiply(cpu::Product product, at::ScalarType dtype) {
  if (const auto scaling = integer_scaling(product.dtype, product.dtype, false))
    product.method = kernels().choose_for_product(product, *scaling);
  if (product.method == cpu::Method::int16) {
    INTEL_EXT_RECORD("int16_product");
  }
  at::Tensor out = empty_result({product.batch, product.rows, product.columns}, dtype);
  kernels().product(product, BoundEpilogue(kLinear, {}, out, 2).get().folded(), threads());
  return product.batch == 1 ? out.squeeze(0) : out.sum(0);
}

// left [rows, inner] times right [inner, columns], both dense. Given some hundreds of rows to pay
// for packing, the convolution kernel is about 15% faster than the general product.
at::Tensor multiply_packed(const at::Tensor& left, const at::Tensor& right, int64_t inner,
                           at::ScalarType dtype) {
  const int64_t rows = left.numel() / inner, columns = right.numel() / inner;
  const cpu::Filter filter = {1, inner, columns, 1, dtype_of(left)};
  at::Tensor out = empty_result({rows, columns}, dtype);
  const cpu::Axis tokens = {rows, rows, 1, 1, 0, 1, inner};
  run_packed({left.const_data_ptr(), filter.compute, 1, 0, {}, tokens, filter, nullptr},
             BoundEpilogue(kLinear, {}, out, 1).get(), right, false, [&](void* to) {
               kernels().pack_transposed(filter, {right.const_data_ptr(), dtype_of(right), columns},
                                         to, threads());
             });
  return out;
}

// gradient [rows, outputs] times weight [outputs, inputs], both dense.
at::Tensor times_weight(const at::Tensor& gradient, const at::Tensor& weight) {
  const int64_t outputs = weight.size(0), inputs = weight.size(1),
                rows = gradient.numel() / outputs;
  const at::ScalarType dtype = gradient.scalar_type();
  if (rows >= 256) return multiply_packed(gradient, weight.contiguous(), outputs, dtype);
  const at::Tensor rounded = weight.to(dtype).contiguous();
  return multiply({{gradient.const_data_ptr(), 0, outputs, 1},
                   {rounded.const_data_ptr(), 0, inputs, 1},
                   dtype_of(dtype),
                   1,
                   rows,
                   outputs,
                   inputs},
                  dtype);
}

// The transpose of gradient [rows, outputs], times input [rows, inputs] or its `windows`, in fp32.
at::Tensor times_input(const at::Tensor& gradient, const at::Tensor& input, int64_t outputs,
                       int64_t inputs, const cpu::Convolution* windows = nullptr) {
  const int64_t rows = gradient.numel() / outputs;
  // That stages each operand once, and while both stay in the cache is 5 to 10% faster.
  if (!windows && rows <= 4096 && std::min(outputs, 2 * inputs) >= 128) {
    const at::Tensor turned = empty_result({outputs, rows}, gradient.scalar_type());
    kernels().transpose({gradient.const_data_ptr(), turned.mutable_data_ptr(), dtype_of(gradient),
                         1, rows, outputs},
                        threads());
    return multiply_packed(turned, input, rows, at::kFloat);
  }
  const int64_t wanted = 8 * threads().count / (outputs * inputs / kBlockElements + 1);
  const int64_t most = std::max<int64_t>(1, std::min(wanted, rows / kShortestPiece));
  const int64_t length = (rows + most - 1) / most, pieces = (rows + length - 1) / length;
  return multiply({{gradient.const_data_ptr(), length * outputs, 1, outputs},
                   {input.const_data_ptr(), length * inputs, inputs, 1},
                   dtype_of(gradient),
                   pieces,
                   outputs,
                   length,
                   inputs,
                   pieces * length - rows,
                   windows},
                  at::kFloat);
}

bool is_pointwise(const cpu::Convolution& c) {
  const auto is_one_to_one = [](const cpu::Axis& a) {
    return a.kernel * a.stride == 1 && a.padding == 0 && a.input == a.output;
  };
  return is_one_to_one(c.depth) && is_one_to_one(c.height) && is_one_to_one(c.width);
}

// `c` is the layer, and `out` its input's gradient.
void depthwise_input_gradient(const at::Tensor& out, const at::Tensor& gradient,
                              const at::Tensor& weight, cpu::Convolution c) {
  INTEL_EXT_RECORD("depthwise_input_gradient");
  const at::Tensor packed = empty_result({kernels().packed_bytes(c.filter)}, at::kByte);
  pack_weight(c.filter, weight, packed.mutable_data_ptr());
  c.packed = packed.const_data_ptr();
  kernels().depthwise_input_gradient({c, gradient.const_data_ptr(), out.mutable_data_ptr()},
                                     threads());
}

at::Tensor input_gradient(const LayerBackward& b, const ConvolutionShape& s, bool transposed,
                          int64_t groups) {
  const at::ScalarType dtype = b.gradient.scalar_type();
  const at::Tensor out = empty_channels_last(b.input_sizes, dtype);
  const Tail tail = BoundEpilogue(kConvolution, {}, out, 1).get();
  if (transposed) {
    cpu::Convolution c =
        describe_convolution(b.gradient, b.weight_sizes, b.input_sizes, s, groups, dtype);
    c.winograd = b.policy.winograd;
    run_packed(c, tail, b.weight, false, [&](void* to) { pack_weight(c.filter, b.weight, to); });
    return out;
  }
  const cpu::Convolution c =
      describe_convolution(out, b.weight_sizes, b.gradient.sizes(), s, groups, dtype);
  if (is_pointwise(c) && groups == 1)
    return times_weight(b.gradient, b.weight).as_strided(out.sizes(), out.strides());
  // Its phases would have too few taps and channels.
  if (c.filter.inputs * c.filter.outputs == 1 && kernels().is_depthwise(c.filter) &&
      c.height.stride * c.width.stride > 1 && std::max(c.height.kernel, c.width.kernel) <= 8) {
    depthwise_input_gradient(out, b.gradient, b.weight, c);
    return out;
  }
  Policy policy = b.policy;
  policy.prepack = false;
  convolve_transposed({b.gradient, b.weight, b.input_sizes, s, groups, policy}, tail,
                      Emitter::at_once());
  return out;
}

// As [output][tap][input], or undefined if the direct product is better.
at::Tensor winograd_weight_gradient(const at::Tensor& gradient, cpu::Convolution c) {
  if (has_faster_tile(c.filter.compute)) return {};
  const cpu::Kernels& k = kernels();
  const int64_t pieces = k.weight_gradient_pieces(c, threads());
  if (pieces == 0) return {};
  const cpu::Filter& f = c.filter;
  const at::Tensor out = empty_result({pieces, f.outputs, f.taps * f.inputs}, at::kFloat);
  if (!k.weight_gradient({c, gradient.const_data_ptr(), pieces, out.mutable_data_ptr<float>()},
                         threads())) {
    return {};
  }
  return pieces == 1 ? out.squeeze(0) : out.sum(0);
}

at::Tensor grouped_weight_gradient(const at::Tensor& gradient, const cpu::Convolution& c) {
  INTEL_EXT_RECORD("grouped_weight_gradient");
  const cpu::Filter& f = c.filter;
  const int64_t pieces = kernels().grouped_gradient_pieces(c, threads());
  const at::Tensor out =
      empty_result({pieces, f.groups * f.outputs, f.taps * f.inputs}, at::kFloat);
  kernels().grouped_weight_gradient(
      {c, gradient.const_data_ptr(), pieces, out.mutable_data_ptr<float>()}, threads());
  return pieces == 1 ? out.squeeze(0) : out.sum(0);
}

// As [output][tap][input]. `c` has one tap along the depth.
at::Tensor gradient_of_layer(const at::Tensor& gradient, const at::Tensor& input,
                             const cpu::Convolution& c) {
  const cpu::Filter& f = c.filter;
  if (f.groups > 1) return grouped_weight_gradient(gradient, c);
  if (at::Tensor sums = winograd_weight_gradient(gradient, c); sums.defined()) return sums;
  return times_input(gradient, input, f.outputs, f.taps * f.inputs, is_pointwise(c) ? nullptr : &c);
}

// Undefined if the kernels do not take it.
at::Tensor weight_gradient(const LayerBackward& b, const ConvolutionShape& s, bool transposed,
                           int64_t groups) {
  if (groups > 1 && s.axes == 3) return {};
  // A transposed layer's is that of the ordinary one from its result to its input.
  at::Tensor input = to_channels_last(b.input), gradient = b.gradient;
  if (transposed) std::swap(input, gradient);
  cpu::Convolution c = describe_convolution(input, b.weight_sizes, gradient.sizes(), s, groups,
                                            gradient.scalar_type());
  c.winograd = b.policy.winograd;
  if (groups > 1 && kernels().grouped_gradient_pieces(c, threads()) == 0) return {};
  std::vector<at::Tensor> layers(std::exchange(c.depth.kernel, 1));
  c.filter.taps /= layers.size();
  for (at::Tensor& layer : layers) {
    layer = gradient_of_layer(gradient, input, c);
    c.depth.padding -= c.depth.dilation;
  }
  const at::Tensor sums = layers.size() > 1 ? at::cat(layers, 1) : layers[0];
  // The kernels multiply an infinite gradient by the padding too, and stock's do not.
  if (!is_pointwise(c) && !std::isfinite(sums.sum().item<float>())) return {};
  at::DimVector sizes(b.weight_sizes);
  std::rotate(sizes.begin() + 1, sizes.begin() + 2, sizes.end());
  return sums.view(sizes).movedim(-1, 1);
}

LayerGradients stock_gradients(const LayerBackward& b, const ConvolutionShape& s, bool transposed,
                               int64_t groups, bool for_input, bool for_weight) {
  const at::ScalarType compute = b.gradient.scalar_type();
  // In channels-last, oneDNN overruns a buffer for strided 1x1 layers with few channels.
  const bool is_unsafe =
      c10::multiply_integers(b.weight_sizes.slice(2)) == 1 && c10::multiply_integers(s.stride) > 1;
  const auto safe = [&](const at::Tensor& t) {
    return is_unsafe ? t.clone(at::MemoryFormat::Contiguous) : t;
  };
  const at::Tensor gradient = safe(for_stock(b.gradient, compute));
  // Only the shape of an operand that was not saved matters.
  const auto operand = [&](const at::Tensor& saved, at::IntArrayRef sizes) {
    if (saved.defined()) return for_stock(saved, compute);
    return at::empty({}, gradient.options()).zero_().expand(sizes);
  };
  at::Tensor input = operand(b.input, b.input_sizes);
  if (is_unsafe) {
    input = safe(input);
  } else if (s.axes == 2 && looks_channels_last(b.gradient)) {
    input = is_plain(input) && !c10::GradMode::is_enabled()
                ? to_channels_last(input)
                : input.contiguous(at::MemoryFormat::ChannelsLast);
  }
  const auto [input_gradient, weight_gradient, none] = at::convolution_backward(
      gradient, input, safe(operand(b.weight, b.weight_sizes)), {}, s.stride, s.leading, s.dilation,
      transposed, s.output_padding, groups, {for_input, for_weight, false});
  return {for_input ? input_gradient : at::Tensor(), for_weight ? weight_gradient : at::Tensor()};
}

// Of the input as rows.
LayerGradients our_linear_gradients(const LayerBackward& b) {
  const int64_t outputs = b.weight_sizes[0], inputs = b.weight_sizes[1];
  LayerGradients results;
  if (b.weight.defined()) results.input = times_weight(b.gradient, b.weight);
  if (b.input.defined()) {
    const at::Tensor input = b.input.contiguous();
    results.weight = b.column_major_weight ? times_input(input, b.gradient, inputs, outputs).t()
                                           : times_input(b.gradient, input, outputs, inputs);
  }
  return results;
}

// The rows of a dense matrix that are not all zeros.
template <class Word>
std::vector<int64_t> filled_rows(const at::Tensor& rows) {
  std::vector<int64_t> found;
  const Word* row = static_cast<const Word*>(rows.const_data_ptr());
  for (int64_t i = 0, length = rows.size(1); i < rows.size(0); ++i, row += length) {
    Word bits = 0;
    for (int64_t j = 0; j < length && !Word(bits << 1); j += 64)
      bits = std::reduce(row + j, row + std::min(j + 64, length), bits, std::bit_or<Word>());
    if (Word(bits << 1)) found.push_back(i);  // the sign does not count
  }
  return found;
}

// Padding, and any other token that the loss does not read, has a gradient of exactly zero. Stock
// multiplies it all the same, so an operand that is not finite is left to the whole product.
std::optional<LayerGradients> without_idle_rows(LayerBackward b) {
  const int64_t outputs = b.weight_sizes[0], inputs = b.weight_sizes[1],
                count = b.gradient.numel() / outputs;
  if (count < 32 || std::min(outputs, inputs) < 128) return {};
  const at::Tensor rows = b.gradient.view({count, outputs});
  const std::vector<int64_t> filled =
      rows.element_size() == 4 ? filled_rows<uint32_t>(rows) : filled_rows<uint16_t>(rows);
  const auto is_finite = [](const at::Tensor& t) {
    return !t.defined() || std::isfinite(t.sum(at::kFloat).item<float>());
  };
  if (filled.empty() || std::ssize(filled) > count * 7 / 8 || !is_finite(b.input)) return {};
  INTEL_EXT_RECORD("without_idle_rows");
  const at::Tensor index = at::tensor(filled);
  b.gradient = rows.index_select(0, index);
  if (b.input.defined()) b.input = b.input.reshape({count, inputs}).index_select(0, index);
  LayerGradients results = our_linear_gradients(b);
  if (!results.input.defined()) return results;
  if (!is_finite(results.input[0])) return {};
  results.input = rows.new_zeros({count, inputs}).index_copy_(0, index, results.input);
  return results;
}

}  // namespace

LayerGradients linear_gradients(const LayerBackward& b) {
  const int64_t outputs = b.weight_sizes[0], inputs = b.weight_sizes[1];
  const at::ScalarType compute = b.gradient.scalar_type();
  LayerGradients results;
  if (b.on_kernels) {
    const std::optional<LayerGradients> spared = without_idle_rows(b);
    results = spared ? *spared : our_linear_gradients(b);
    if (b.weight.defined()) results.input = results.input.view(b.input_sizes);
    return results;
  }
  const at::Tensor rows = for_stock(b.gradient, compute).reshape({-1, outputs});
  if (b.weight.defined()) results.input = rows.mm(for_stock(b.weight, compute)).view(b.input_sizes);
  if (b.input.defined()) {
    const at::Tensor input = for_stock(b.input, compute).reshape({-1, inputs});
    results.weight = b.column_major_weight ? input.t().mm(rows).t() : rows.t().mm(input);
  }
  return results;
}

LayerGradients convolution_gradients(const LayerBackward& b, const ConvolutionShape& s,
                                     bool transposed, int64_t groups) {
  const bool for_input = b.weight.defined(), for_weight = b.input.defined();
  LayerGradients results;
  if (b.on_kernels && for_input && (transposed || has_phases(s.stride, s.dilation, s.axes)))
    results.input = input_gradient(b, s, transposed, groups);
  if (b.on_kernels && for_weight) results.weight = weight_gradient(b, s, transposed, groups);
  const bool lacks_input = for_input && !results.input.defined(),
             lacks_weight = for_weight && !results.weight.defined();
  if (!lacks_input && !lacks_weight) return results;
  const LayerGradients rest = stock_gradients(b, s, transposed, groups, lacks_input, lacks_weight);
  return {lacks_input ? rest.input : results.input, lacks_weight ? rest.weight : results.weight};
}

at::Tensor gradient_in_layout(const at::Tensor& gradient, bool channels_last) {
  const bool on_kernels = is_plain(gradient) && !c10::GradMode::is_enabled();
  if (!channels_last && on_kernels) return to_channels_first(gradient);
  const auto dense = [](const at::Tensor& t) { return t.contiguous().view(-1).view(t.sizes()); };
  if (!channels_last) return dense(gradient);
  return dense((on_kernels ? to_channels_last(gradient) : gradient).movedim(1, -1)).movedim(-1, 1);
}

at::Tensor pass_back_from_result(const Activation& activation, const at::Tensor& gradient,
                                 const at::Tensor& result) {
  switch (activation.kernel) {
    case cpu::Activation::clamp: return at::threshold_backward(gradient, result, 0);
    case cpu::Activation::sigmoid: return at::sigmoid_backward(gradient, result);
    case cpu::Activation::tanh: return at::tanh_backward(gradient, result);
    default: return gradient;
  }
}

}  // namespace intel_ext::ops
