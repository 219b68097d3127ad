// Loads and stores of fp32, bf16 and fp16 elements as vectors of floats.
#pragma once

#include "cpu/kernels/isa/simd.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

INTEL_EXT_INLINE constexpr int64_t size_of(Dtype dtype) { return dtype == Dtype::f32 ? 4 : 2; }

INTEL_EXT_INLINE const char* element(const void* base, Dtype dtype, int64_t index) {
  return static_cast<const char*>(base) + index * size_of(dtype);
}
INTEL_EXT_INLINE char* element(void* base, Dtype dtype, int64_t index) {
  return static_cast<char*>(base) + index * size_of(dtype);
}
INTEL_EXT_INLINE const char* element(const Rows& rows, int64_t row, int64_t column) {
  return element(rows.data, rows.dtype, row * rows.stride + column);
}
INTEL_EXT_INLINE char* element(const MutableRows& rows, int64_t row, int64_t column) {
  return element(rows.data, rows.dtype, row * rows.stride + column);
}

template <class Vector>
INTEL_EXT_INLINE Vector read(const void* from, int64_t count) {
  Vector lanes;
  if (count >= kLanes) {
    __builtin_memcpy(&lanes, from, sizeof lanes);
  } else {
    read_lanes(lanes, from, static_cast<int>(count));
  }
  return lanes;
}

template <class Vector>
INTEL_EXT_INLINE void write(void* to, Vector lanes, int64_t count) {
  if (count >= kLanes) {
    __builtin_memcpy(to, &lanes, sizeof lanes);
  } else {
    write_lanes(to, lanes, static_cast<int>(count));
  }
}

// These touch at most `count` elements. A constant `dtype` or `count` leaves no branch behind.
INTEL_EXT_INLINE Vec load(const void* from, Dtype dtype = Dtype::f32, int64_t count = kLanes) {
  if (dtype == Dtype::f32) return read<Vec>(from, count);
  const Halves halves = read<Halves>(from, count);
  return dtype == Dtype::bf16 ? from_bf16(halves) : from_f16(halves);
}

INTEL_EXT_INLINE void store(void* to, Vec x, Dtype dtype = Dtype::f32, int64_t count = kLanes) {
  if (dtype == Dtype::f32) return write(to, x, count);
  write(to, dtype == Dtype::bf16 ? to_bf16(x) : to_f16(x), count);
}

INTEL_EXT_INLINE Vec round_to(Vec x, Dtype precision) {
  if (precision == Dtype::f32) return x;
  return precision == Dtype::bf16 ? from_bf16(to_bf16(x)) : from_f16(to_f16(x));
}

// The rounding still owed to an element of `dtype` that is to have `precision`.
INTEL_EXT_INLINE constexpr Dtype rounding_for(Dtype dtype, Dtype precision) {
  return dtype == precision ? Dtype::f32 : precision;
}

template <Dtype kValue>
struct DtypeConstant {
  static constexpr Dtype kDtype = kValue;
  constexpr operator Dtype() const { return kValue; }
};

// Calls `body` with `dtype` as a compile-time constant.
template <class Body>
INTEL_EXT_INLINE void with_dtype(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::f32: return body(DtypeConstant<Dtype::f32>());
    case Dtype::bf16: return body(DtypeConstant<Dtype::bf16>());
    case Dtype::f16: return body(DtypeConstant<Dtype::f16>());
  }
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
