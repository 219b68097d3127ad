#include "ops/autograd/layer_gradients.h"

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
#include "ops/twins.h"
#include "runtime/memory.h"

namespace intel_ext::ops {
namespace {

// A long sum with a small result is cut into pieces for the threads, of at least this length.
constexpr int64_t kShortestPiece = 768;
// The result is shared out in blocks of about this many elements.
constexpr int64_t kBlockElements = 1 << 18;

at::Tensor for_stock(const at::Tensor& tensor, at::ScalarType compute) {
  return tensor.to(compute).to(stock_dtype(tensor, compute));
}

at::Tensor multiply(const cpu::Product& product, at::ScalarType dtype) {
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
  return c.filter.taps * c.height.stride * c.width.stride == 1 &&
         c.height.padding + c.width.padding == 0;
}

// The input positions that leave `residue` when divided by the stride. Their gradient is a
// convolution, with a stride of 1, of the result's gradient with some of the taps in reverse.
struct Phase {
  Phase(const cpu::Axis& a, int64_t residue) : first_tap((residue + a.padding) % a.stride) {
    const int64_t taps = (a.kernel - first_tap + a.stride - 1) / a.stride;
    const int64_t positions = (a.input - residue + a.stride - 1) / a.stride;
    const int64_t span = (taps - 1) * a.dilation;
    const int64_t low = (residue + a.padding) / a.stride - span, high = low + positions + span;
    begin = std::max<int64_t>(low, 0);
    end = taps > 0 && positions > 0 ? std::min(high, a.output) : 0;
    leading = begin - low;
    trailing = high - end;
  }
  bool is_empty() const { return end <= begin; }

  int64_t first_tap;
  int64_t begin, end;  // of the result's positions that it reads
  int64_t leading, trailing;
};

// [groups * inputs, outputs of a group, height, width], channels-last.
at::Tensor turned_weight(const at::Tensor& weight, int64_t groups) {
  const int64_t outputs = weight.size(0) / groups;
  return to_channels_last(to_channels_first(weight).view({groups, outputs, -1}))
      .transpose(1, 2)
      .view({groups * weight.size(1), weight.size(2), weight.size(3), outputs})
      .permute({0, 3, 1, 2});
}

at::Tensor depthwise_input_gradient(const at::Tensor& gradient, const at::Tensor& weight,
                                    cpu::Convolution c) {
  INTEL_EXT_RECORD("depthwise_input_gradient");
  const at::Tensor dense = weight.contiguous(),
                   packed = empty_result({kernels().packed_bytes(c.filter)}, at::kByte);
  kernels().pack(c.filter, {dense.const_data_ptr(), dtype_of(dense), false},
                 packed.mutable_data_ptr(), threads());
  c.packed = packed.const_data_ptr();
  at::Tensor out = empty_channels_last({c.batch, c.filter.groups, c.height.input, c.width.input},
                                       gradient.scalar_type());
  kernels().depthwise_input_gradient({c, gradient.const_data_ptr(), out.mutable_data_ptr()},
                                     threads());
  return out;
}

at::Tensor input_gradient(const at::Tensor& gradient, const at::Tensor& weight,
                          const cpu::Convolution& c, Policy policy) {
  const cpu::Axis &height = c.height, &width = c.width;
  if (is_pointwise(c) && c.filter.groups == 1) {
    return times_weight(gradient, weight)
        .view({c.batch, height.input, width.input, -1})
        .permute({0, 3, 1, 2});
  }
  // Its phases would have too few taps to pay for their copies.
  if (c.filter.inputs * c.filter.outputs == 1 && kernels().is_depthwise(c.filter) &&
      height.stride * width.stride > 1 && std::max(height.kernel, width.kernel) <= 8)
    return depthwise_input_gradient(gradient, weight, c);
  policy.out_dtype = policy.dtype;
  policy.prepack = false;
  const at::Tensor turned = turned_weight(weight, c.filter.groups);
  const auto phase_gradient = [&](const Phase& down, const Phase& across) {
    at::Tensor taps = turned.slice(2, down.first_tap, {}, height.stride)
                          .slice(3, across.first_tap, {}, width.stride);
    if (taps.size(2) * taps.size(3) > 1) taps = taps.flip({2, 3});
    const at::Tensor part =
        gradient.slice(2, down.begin, down.end).slice(3, across.begin, across.end);
    return convolution_cpu({{part, taps, {}}, {}, policy},
                           {1,
                            {down.leading, across.leading, down.trailing, across.trailing},
                            {height.dilation, width.dilation},
                            false,
                            0,
                            c.filter.groups,
                            true});
  };
  if (const Phase down(height, 0), across(width, 0);
      height.stride * width.stride == 1 && !down.is_empty() && !across.is_empty()) {
    return phase_gradient(down, across);
  }
  at::Tensor whole = empty_channels_last({c.batch, turned.size(0), height.input, width.input},
                                         gradient.scalar_type());
  for (int64_t y = 0; y < std::min(height.stride, height.input); ++y) {
    for (int64_t x = 0; x < std::min(width.stride, width.input); ++x) {
      const Phase down(height, y), across(width, x);
      at::Tensor part = whole.slice(2, y, {}, height.stride).slice(3, x, {}, width.stride);
      down.is_empty() || across.is_empty() ? part.zero_()
                                           : part.copy_(phase_gradient(down, across));
    }
  }
  return whole;
}

// As [output][tap][input], or undefined if the direct product is better.
at::Tensor winograd_weight_gradient(const at::Tensor& gradient, cpu::Convolution c) {
  const cpu::Kernels& k = kernels();
  const int64_t pieces = k.weight_gradient_pieces(c, threads());
  if (pieces == 0) return {};
  const cpu::Filter& f = c.filter;
  c.width.input_stride = f.inputs;
  c.height.input_stride = c.width.input * f.inputs;
  c.batch_stride = c.height.input * c.height.input_stride;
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

at::Tensor weight_gradient(const at::Tensor& gradient, const at::Tensor& input,
                           const cpu::Convolution& c) {
  const cpu::Filter& f = c.filter;
  at::Tensor sums =
      f.groups > 1 ? grouped_weight_gradient(gradient, c) : winograd_weight_gradient(gradient, c);
  if (!sums.defined())
    sums =
        times_input(gradient, input, f.outputs, f.taps * f.inputs, is_pointwise(c) ? nullptr : &c);
  return sums.view({f.groups * f.outputs, c.height.kernel, c.width.kernel, f.inputs})
      .permute({0, 3, 1, 2});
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
  if (!b.on_kernels) return stock_gradients(b, s, transposed, groups, for_input, for_weight);
  bool phases_fit = true;
  for (int64_t i = 0; i < s.axes; ++i) phases_fit &= s.stride[i] == 1 || s.dilation[i] == 1;
  const auto axis = [&](int64_t i) -> cpu::Axis {
    if (i < 0) return {};
    return {b.input_sizes[i + 2], b.gradient.size(i + 2), b.weight_sizes[i + 2],
            s.stride[i],          s.leading[i],           s.dilation[i]};
  };
  const cpu::Dtype dtype = dtype_of(b.gradient);
  cpu::Convolution c = {nullptr,          dtype, b.input_sizes[0], 0, axis(s.axes - 2),
                        axis(s.axes - 1), {},    nullptr};
  c.filter = {groups, b.weight_sizes[1], b.weight_sizes[0] / groups,
              c.height.kernel * c.width.kernel, dtype};
  const bool our_input = for_input && phases_fit;
  const bool our_weight =
      for_weight && (groups == 1 || kernels().grouped_gradient_pieces(c, threads()) > 0);
  LayerGradients results;
  if (our_input != for_input || our_weight != for_weight) {
    results =
        stock_gradients(b, s, transposed, groups, our_input != for_input, our_weight != for_weight);
  }

  const auto as_image = [&](const at::Tensor& t) { return s.axes == 1 ? t.unsqueeze(2) : t; };
  const auto as_given = [&](const at::Tensor& t) { return s.axes == 1 ? t.squeeze(2) : t; };
  if (our_input) {
    results.input = as_given(input_gradient(as_image(b.gradient), as_image(b.weight), c, b.policy));
  }
  if (our_weight) {
    const at::Tensor input = to_channels_last(b.input);
    c.input = input.const_data_ptr();
    c.winograd = b.policy.winograd;
    results.weight = as_given(weight_gradient(b.gradient, input, c));
    // That kernel multiplies an infinite gradient by the padding too, and stock's does not.
    if (groups > 1 && !std::isfinite(results.weight.sum().item<float>()))
      results.weight = stock_gradients(b, s, transposed, groups, false, true).weight;
  }
  return results;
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
