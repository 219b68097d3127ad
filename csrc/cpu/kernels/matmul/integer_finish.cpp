// The epilogue of an int8 layer, whose residual and result may be bytes too.

#include "cpu/kernels/matmul/integer_tile.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

// For each column of a region.
struct Columns {
  Columns(const IntegerConvolution& c, const Region& r) {
    const int32_t* all = reinterpret_cast<const int32_t*>(c.survey + 1);
    for (int64_t j = 0; j < r.columns; j += kLanes) {
      store(totals + j, load(all + r.column + j, Dtype::f32, r.columns - j));
      store(scales + j, load(c.weight_scales + r.column + j, Dtype::f32, r.columns - j));
    }
  }

  int32_t totals[kIntegerStrip];  // of the weight's levels, which the input's zero multiplies
  float scales[kIntegerStrip];
};

const uint8_t* bytes_at(const void* data, int64_t stride, const Region& r) {
  return static_cast<const uint8_t*>(data) + r.row * stride + r.column;
}

// Wraps around, as the sum itself may have: the difference fits.
INTEL_EXT_INLINE Vec centred(Ints sum, Ints offset) {
  return to_floats((Ints)((Bits)sum - (Bits)offset));
}

enum class Residual { none, bytes, floats };

// Bytes to bytes through a clamp, in one pass: the grids are folded into the scale and the shift.
template <Residual kResidual>
void finish_quickly(const IntegerConvolution& c, const Epilogue& e, const Region r,
                    const int32_t* sums) {
  const Columns columns(c, r);
  const float inverse = 1 / c.out_grid->scale, zero = c.out_grid->zero;
  const Grid before = kResidual == Residual::bytes ? *c.before_grid : Grid{1, 0};
  const Vec factor = splat(before.scale * inverse);
  const auto bound = [&](float value, float otherwise) {
    if (e.activation != Activation::clamp) return splat(otherwise);
    return at_most(at_least(splat(value * inverse + zero), Vec{}), splat(255));
  };
  const Vec low = bound(e.alpha, 0), high = bound(e.beta, 255);
  const int64_t out_stride = e.out.stride;
  const int64_t before_size = kResidual == Residual::floats ? sizeof(float) : 1;
  const int64_t before_stride = e.before.stride * before_size;

  const auto column = [&](int64_t j, int64_t count) INTEL_EXT_ALWAYS {
    const Vec scale =
        load(columns.scales + j) * load(e.scale + r.column + j) * (c.grid->scale * inverse);
    const Vec shift = load(e.shift + r.column + j) * inverse + zero - factor * before.zero;
    const Ints offset = load_ints(columns.totals + j) * static_cast<int32_t>(c.grid->zero);
    uint8_t* out = const_cast<uint8_t*>(bytes_at(e.out.data, out_stride, r)) + j;
    const uint8_t* residual = static_cast<const uint8_t*>(e.before.data);
    if (kResidual != Residual::none)
      residual += r.row * before_stride + (r.column + j) * before_size;
    for (int64_t i = 0; i < r.rows; ++i) {
      Vec y = centred(load_ints(sums + i * kIntegerStrip + j), offset) * scale + shift;
      if (kResidual == Residual::bytes)
        y += load_bytes(residual + i * before_stride, count) * factor;
      if (kResidual == Residual::floats)
        y += load(residual + i * before_stride, Dtype::f32, count) * factor;
      store_bytes(out + i * out_stride, to_levels(y, low, high), count);
    }
  };
  int64_t j = 0;
  for (; j + kLanes <= r.columns; j += kLanes) column(j, kLanes);
  if (j < r.columns) column(j, r.columns - j);
}

// To the `sums` of one row, which are floats by now.
INTEL_EXT_INLINE void add_outliers(const IntegerConvolution& c, const Region& r,
                                   const Columns& columns, void* sums) {
  const int64_t length = c.weight.length;
  for (const Outlier* o = c.outliers + r.row * most_outliers(length); o->input >= 0; ++o) {
    const int8_t* quads = c.weight.levels + o->input / 4 * 4 * kPanelOutputs;
    for (int64_t j = 0; j < r.columns; j += kLanes) {
      const int64_t output = r.column + j;
      const Bits quad = (Bits)load(quads + output / kPanelOutputs * panel_bytes(length) +
                                   output % kPanelOutputs * 4);
      const Vec levels = to_floats((Ints)(quad << (24 - o->input % 4 * 8)) >> 24);
      char* at = element(sums, Dtype::f32, j);
      store(at, load(at) + levels * load(columns.scales + j) * o->value);
    }
  }
}

// Anything else passes through floats, and the float layers' epilogue.
void finish_as_floats(const IntegerConvolution& c, const Epilogue& whole, const Region r,
                      int32_t* sums, float* spare) {
  const auto each = [&](const auto& body) INTEL_EXT_ALWAYS {
    for (int64_t i = 0; i < r.rows; ++i) {
      for (int64_t j = 0; j < r.columns; j += kLanes) body(i, j, i * kIntegerStrip + j);
    }
  };
  const Columns columns(c, r);
  for (int64_t i = 0; i < r.rows; ++i) {
    const Grid grid = c.grid[c.outliers ? r.row + i : 0];
    const Ints zero = static_cast<int32_t>(grid.zero) - Ints{};
    for (int64_t j = 0; j < r.columns; j += kLanes) {
      int32_t* at = sums + i * kIntegerStrip + j;
      const Vec sum = centred(load_ints(at), load_ints(columns.totals + j) * zero);
      store(at, sum * load(columns.scales + j) * grid.scale);
    }
    if (c.outliers)
      add_outliers(c, {r.row + i, r.column, 1, r.columns}, columns, sums + i * kIntegerStrip);
  }

  // The same epilogue, with the region at its origin.
  Epilogue e = whole;
  e.scale += r.column;
  e.shift += r.column;
  if (e.slope) e.slope += r.column;
  if (e.after.data) e.after.data = element(whole.after, r.row, r.column);
  if (c.before_grid) {
    const Grid grid = *c.before_grid;
    const uint8_t* bytes = bytes_at(e.before.data, e.before.stride, r);
    each([&](int64_t i, int64_t j, int64_t at) {
      const Vec levels = load_bytes(bytes + i * whole.before.stride + j, r.columns - j);
      store(spare + at, (levels - grid.zero) * grid.scale);
    });
    e.before = {spare, Dtype::f32, kIntegerStrip};
  } else if (e.before.data) {
    e.before.data = element(whole.before, r.row, r.column);
  }
  e.out = c.out_grid ? MutableRows{sums, Dtype::f32, kIntegerStrip}
                     : MutableRows{element(whole.out, r.row, r.column), e.out.dtype, e.out.stride};
  finish_for(e)(e, reinterpret_cast<float*>(sums), kIntegerStrip, {0, 0, r.rows, r.columns});
  if (!c.out_grid) return;

  const float inverse = 1 / c.out_grid->scale, zero = c.out_grid->zero;
  uint8_t* out = const_cast<uint8_t*>(bytes_at(whole.out.data, whole.out.stride, r));
  each([&](int64_t i, int64_t j, int64_t at) {
    store_bytes(out + i * whole.out.stride + j, to_levels(load(sums + at) * inverse + zero),
                r.columns - j);
  });
}

}  // namespace

void finish_integers(const IntegerConvolution& c, const Epilogue& e, const Region& region,
                     int32_t* sums, float* spare) {
  const bool clamps = e.activation == Activation::none || e.activation == Activation::clamp;
  if (c.out_grid && !c.outliers && clamps && !e.after.data) {
    if (!e.before.data) return finish_quickly<Residual::none>(c, e, region, sums);
    if (c.before_grid) return finish_quickly<Residual::bytes>(c, e, region, sums);
    if (e.before.dtype == Dtype::f32) return finish_quickly<Residual::floats>(c, e, region, sums);
  }
  finish_as_floats(c, e, region, sums, spare);
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
