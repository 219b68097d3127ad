#include "ops/steps.h"

#include <c10/util/overloaded.h>

#include <algorithm>
#include <atomic>

#include "cpu/table.h"
#include "ops/host.h"

namespace intel_ext::ops {
namespace {

std::atomic<uint64_t> change_count{0};
thread_local cpu::Method last_method = cpu::Method::none;

// Its arrays are valid until this thread's next call.
cpu::Epilogue fold(const Tail& t, const cpu::Kernels& k) {
  thread_local std::vector<float> floats;
  const int64_t padded = t.channels + cpu::kChannelPadding;
  floats.resize(std::max<size_t>(floats.size(), padded * (t.mean.data ? 7 : 3)));
  const auto array = [&, first = floats.data()](int index) { return first + index * padded; };
  const auto copy = [&](const cpu::Rows& values, int index, int64_t count) {
    k.convert(array(index), cpu::Dtype::f32, values.data, values.dtype, count, cpu::Dtype::f32);
    return array(index);
  };
  const auto as_floats = [&](const cpu::Rows& values, int spare) -> const float* {
    if (values.dtype == cpu::Dtype::f32) return static_cast<const float*>(values.data);
    return copy(values, spare, t.channels);
  };

  cpu::Epilogue e = t.epilogue;
  e.scale = array(0);
  e.shift = array(1);
  e.slope = array(2);
  std::fill(array(0) + (t.mean.data ? t.channels : 0), array(1), 1.f);
  std::fill(array(1) + (t.bias.data ? t.channels : 0), array(2), 0.f);
  if (t.bias.data) copy(t.bias, 1, t.channels);
  if (t.mean.data) {
    k.fold_norm({as_floats(t.mean, 3), as_floats(t.variance, 4), as_floats(t.norm_weight, 5),
                 as_floats(t.norm_bias, 6), t.epsilon},
                t.channels, array(0), array(1));
  }
  if (t.slope.data) {
    const int64_t count = t.shares_slope ? 1 : t.channels;
    const float* slope = copy(t.slope, 2, count);
    std::fill(array(2) + count, array(3), float{slope[0]});
  }
  return e;
}

}  // namespace

bool run(const Step& step) {
  const cpu::Kernels& k = kernels();
  const cpu::Threads pool = threads();
  bool done = true;
  std::visit(c10::overloaded(
                 [&](const cpu::Convolution& c) {
                   last_method = k.convolution(c, fold(step.tail, k), pool);
                   done = last_method != cpu::Method::none;
                 },
                 [&](const cpu::Linear& l) { last_method = k.linear(l, fold(step.tail, k), pool); },
                 [&](const cpu::Product& p) { k.product(p, fold(step.tail, k), pool); },
                 [&](const Sums& s) {
                   k.epilogue(s.sums, s.rows, step.tail.channels, fold(step.tail, k), pool);
                 },
                 [&](const cpu::IntegerConvolution& c) {
                   k.integer_convolution(c, fold(step.tail, k), pool);
                 },
                 [&](const cpu::WeightOnlyLinear& l) {
                   k.weight_only_linear(l, fold(step.tail, k), pool);
                 },
                 [&](const cpu::Rounding& r) { done = k.round_to_bytes(r, pool); },
                 [&](const cpu::Attention& a) { done = k.attention(a, pool); },
                 [&](const Pool& p) { (k.*p.kernel)(p.pooling, pool); },
                 [&](const cpu::LayerNorm& n) { k.layer_norm(n, pool); },
                 [&](const cpu::Transposition& t) { k.transpose(t, pool); }),
             step.work);
  return done;
}

cpu::Method take_last_method() { return std::exchange(last_method, cpu::Method::none); }

bool launch(const Step& step) {
  if (witness()) witness()->saw_step(step);
  return run(step);
}

void for_each_pointer(Step& step, c10::function_ref<void(const void*&)> visit) {
  const auto each = [&]<class... T>(T*&... pointers) {
    const auto one = [&]<class U>(U*& pointer) {
      const void* untyped = pointer;
      visit(untyped);
      pointer = static_cast<U*>(const_cast<void*>(untyped));
    };
    (one(pointers), ...);
  };
  Tail& t = step.tail;
  each(t.epilogue.before.data, t.epilogue.after.data, t.epilogue.out.data, t.bias.data, t.mean.data,
       t.variance.data, t.norm_weight.data, t.norm_bias.data, t.slope.data);
  std::visit(
      c10::overloaded(
          [&](cpu::Convolution& c) { each(c.input, c.packed, c.scaled); },
          [&](cpu::Linear& l) { each(l.input.data, l.weight.data); },
          [&](cpu::Product& p) { each(p.left.data, p.right.data); },
          [&](Sums& s) { each(s.sums.data); },
          [&](cpu::IntegerConvolution& c) {
            each(c.input, c.weight.levels, c.survey, c.weight_scales, c.grid, c.before_grid,
                 c.out_grid, c.sums);
          },
          [&](cpu::WeightOnlyLinear& l) { each(l.input.data, l.levels, l.scales, l.zeros); },
          [&](cpu::Rounding& r) { each(r.input.data, r.smoothing, r.out, r.grid, r.row_grids); },
          [&](cpu::Attention& a) {
            each(a.query.data, a.key.data, a.value.data, a.mask.data, a.out.data, a.log_sums);
          },
          [&](Pool& p) { each(p.pooling.input, p.pooling.out, p.pooling.factors); },
          [&](cpu::LayerNorm& n) {
            each(n.input, n.out, n.weight, n.bias, n.mean, n.inverse_deviation);
          },
          [&](cpu::Transposition& m) { each(m.from, m.to); }),
      step.work);
}

Witness*& witness() {
  thread_local Witness* current = nullptr;
  return current;
}

uint64_t changes() { return change_count.load(); }
void note_change() { ++change_count; }

}  // namespace intel_ext::ops
