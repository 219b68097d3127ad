// The cost model: which method makes a layer's sums, by its shape and this CPU. Costs are in FMAs.
// They are reckoned for one thread, so that the choice does not depend on how many there are.

#include "cpu/attention.h"
#include "cpu/kernels/conv/winograd_plan.h"
#include "cpu/kernels/drivers.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

constexpr Threads kAlone = {1, nullptr};
// A method must promise this share of a simpler one's cost.
constexpr double kMargin = 0.9;
// Scaling one vector of a row that lies in place, of one that must be gathered, and of weights.
constexpr double kRowCost = 5;
constexpr double kWindowCost = 9;
constexpr double kWeightCost = 40;
// Scaling one vector that has been staged.
constexpr double kLaneCost = 10;
// Turning one vector of sums into floats, after each block.
constexpr double kWideningCost = 4;

double float_rate(Dtype compute) { return uses_pairs(compute) ? 2 : 1; }

double weight_vectors(const Filter& f) {
  return double(f.taps) * f.inputs * ceil_div(f.outputs, kLanes);
}

double pixels_of(const Convolution& c) {
  return double(c.batch) * c.height.output * c.width.output;
}

double direct_cost(const Convolution& c) {
  return share_of_work(c) * pixels_of(c) * weight_vectors(c.filter) / float_rate(c.filter.compute);
}

double winograd_cost(const Convolution& c) {
  return winograd::fits(c) ? winograd::Plan(c, Method::winograd, kAlone).cost / kMargin : kInfinity;
}

double int16_cost(const Convolution& c) {
  const Filter& f = c.filter;
  const Blocks blocks(f.taps * f.inputs, f.compute);
  return pixels_of(c) *
         (weight_vectors(f) / integer_rate() +
          ceil_div(f.inputs, kLanes) * f.taps * (f.taps > 1 ? kWindowCost : kRowCost) +
          blocks.count * ceil_div(f.outputs, kLanes) * kWideningCost);
}

// Transposed, 8 rows would leave half of an AVX-512 vector empty.
bool has_few_rows(const Linear& l) { return l.rows <= (uses_pairs(l.compute) ? 4 : 8); }
bool has_few_outputs(const Linear& l) { return l.outputs <= kFewOutputs && l.outputs < l.rows; }

}  // namespace

double winograd_gain(const Convolution& c) { return direct_cost(c) / winograd_cost(c); }

Method choose_for_convolution(const Convolution& given, Scaling scaling) {
  // A weight has one copy, so integers stand against Winograd's floats only at a usual size.
  Convolution c = given;
  if (winograd::fits(c) && !winograd::fits_integers(c)) {
    c.width.input = c.width.output = c.height.kernel == 1 ? 1 << 12 : 32;
    c.height.input = c.height.output = c.height.kernel == 1 ? 1 : 32;
    c.batch = c.depth.input = c.depth.output = c.depth.kernel == 1 ? 1 : 32;
  }
  const Filter& f = c.filter;
  if (f.groups > 1 || integer_rate() == 0) return Method::direct;
  const bool forced = scaling == Scaling::forced;
  if (!forced && (integer_rate() <= 1 || f.inputs < 32)) return Method::direct;
  const double in_floats = __builtin_fmin(direct_cost(c), winograd_cost(c));
  const double scaling_cost = scaling == Scaling::each_call ? weight_vectors(f) * kWeightCost : 0;
  // Either way these keep their float panels, as a weight's one copy must suit every input.
  if (winograd::fits_integers(c) && (f.compute == Dtype::bf16 || !forced)) {
    if (f.compute != Dtype::bf16) return Method::direct;  // the transforms lose too much
    const double cost = winograd::Plan(c, Method::int16_winograd, kAlone).cost + 2 * scaling_cost;
    return forced || cost < kMargin * in_floats ? Method::int16_winograd : Method::direct;
  }
  return forced || int16_cost(c) + scaling_cost < kMargin * in_floats ? Method::int16
                                                                      : Method::direct;
}

Method choose_for_linear(const Linear& l, Scaling scaling) {
  if (integer_rate() == 0 || has_few_rows(l) || l.outputs < 16) return Method::direct;
  if (scaling == Scaling::forced) return Method::int16;
  // For one vector of weights, which floats must convert too.
  const double rows = round_up(l.rows, kLanes);
  const double cost = rows / integer_rate() + kRowCost + rows * kWeightCost / 4 / l.outputs;
  return l.inputs >= 64 && cost < kMargin * (rows / float_rate(l.compute) + 2) ? Method::int16
                                                                               : Method::direct;
}

Method choose_for_product(const Product& p, Scaling scaling) {
  if (p.dtype != Dtype::bf16 || uses_pairs(p.dtype) || p.left.column_stride == 1 ||
      integer_rate() == 0)
    return Method::direct;
  // For one step of a block, which is at most about this long on a side.
  const double rows = min(p.rows, 512), columns = min(p.columns, 512);
  const double cost = rows * columns / integer_rate() + (rows + columns) * kLaneCost;
  return scaling == Scaling::forced || (p.inner >= 64 && cost < kMargin * rows * columns)
             ? Method::int16
             : Method::direct;
}

Method choose_for_attention(const Attention& a, Scaling scaling) {
  if (uses_pairs(a.query.dtype) || integer_rate() == 0 || a.queries < kLanes) return Method::direct;
  // For one key and one vector of features, in both products.
  const double cost =
      a.queries * (2 / integer_rate() + 2 * kWideningCost / a.features) + 2 * kLaneCost;
  return scaling == Scaling::forced || (a.keys >= 32 && cost < kMargin * 2 * a.queries)
             ? Method::int16
             : Method::direct;
}

Method convolution(const Convolution& c, const Epilogue& epilogue, const Threads& threads) {
  if (is_depthwise(c.filter)) {
    if (!depthwise_convolution(c, epilogue, threads)) narrow_convolution(c, epilogue, threads);
    return Method::direct;
  }
  if (c.method == Method::int16_winograd && winograd_convolution(c, c.method, epilogue, threads))
    return c.method;
  if (c.method == Method::int16)
    return dense_convolution(c, epilogue, threads) ? c.method : Method::none;
  if (winograd_cost(c) < direct_cost(c) && winograd::has_mixed_taps(c.filter, c.packed) &&
      winograd_convolution(c, Method::winograd, epilogue, threads)) {
    return Method::winograd;
  }
  dense_convolution(c, epilogue, threads);
  return Method::direct;
}

Method linear(const Linear& l, const Epilogue& epilogue, const Threads& threads) {
  if (has_few_outputs(l)) {
    few_output_linear(l, epilogue, threads);
  } else if (has_few_rows(l)) {
    few_row_linear({1, &l, &epilogue}, threads);
  } else if (many_row_linear({1, &l, &epilogue}, threads)) {
    return l.method;
  } else {
    Linear in_floats = l;
    in_floats.method = Method::direct;
    many_row_linear({1, &in_floats, &epilogue}, threads);
  }
  return Method::direct;
}

void linear_stage(const Stage& stage, const Threads& threads) {
  if (has_few_rows(stage.layers[0])) return few_row_linear(stage, threads);
  many_row_linear(stage, threads);
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
