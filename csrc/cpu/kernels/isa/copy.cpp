#include "cpu/kernels/isa/copy.h"

#include "cpu/kernels/isa/partition.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

template <Dtype kTo, Dtype kFrom, Dtype kRounding>
void convert_rows_as(MutableRows to, Rows from, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i) {
    const char* source = element(from.data, kFrom, i * from.stride);
    char* target = element(to.data, kTo, i * to.stride);
    const auto vector = [&](int64_t j, int64_t count) INTEL_EXT_ALWAYS {
      if constexpr (kTo == kFrom && kTo != Dtype::f32 && kRounding == Dtype::f32) {
        write(element(target, kTo, j), read<Halves>(element(source, kFrom, j), count), count);
      } else {
        const Vec x = round_to(load(element(source, kFrom, j), kFrom, count), kRounding);
        store(element(target, kTo, j), x, kTo, count);
      }
    };
    int64_t j = 0;
    for (; j + kLanes <= columns; j += kLanes) vector(j, kLanes);
    if (j < columns) vector(j, columns - j);
  }
}

template <Dtype kDtype>
INTEL_EXT_INLINE void transpose_piece(char* to, int64_t to_stride, const char* from,
                                      int64_t from_stride, int64_t rows, int64_t columns) {
  Vec square[kLanes];
  INTEL_EXT_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    const char* source = element(from, kDtype, i * from_stride);
    if constexpr (kDtype == Dtype::f32) {
      square[i] = i < rows ? read<Vec>(source, columns) : Vec{};
    } else {
      square[i] = i < rows ? (Vec)zero_extend(read<Halves>(source, columns)) : Vec{};
    }
  }
  transpose_square(square);
  INTEL_EXT_UNROLL
  for (int j = 0; j < kLanes; ++j) {
    if (j >= columns) continue;
    if constexpr (kDtype == Dtype::f32) {
      write(element(to, kDtype, j * to_stride), square[j], rows);
    } else {
      write(element(to, kDtype, j * to_stride), narrow((Bits)square[j]), rows);
    }
  }
}

// Each side has a stride between its few lines, and one along them.
template <Dtype kDtype>
void move_singly(void* to, int64_t to_line, int64_t to_step, const void* from, int64_t from_line,
                 int64_t from_step, int64_t lines, int64_t length) {
  for (int64_t i = 0; i < lines; ++i) {
#pragma GCC unroll 4
    for (int64_t j = 0; j < length; ++j) {
      __builtin_memcpy(element(to, kDtype, i * to_line + j * to_step),
                       element(from, kDtype, i * from_line + j * from_step), size_of(kDtype));
    }
  }
}

template <Dtype kDtype>
void transpose_rows_as(MutableRows to, Rows from, int64_t rows, int64_t columns) {
  // An image's colour planes would leave most of a square empty.
  if (rows <= 4)
    return move_singly<kDtype>(to.data, 1, to.stride, from.data, from.stride, 1, rows, columns);
  if (columns <= 4)
    return move_singly<kDtype>(to.data, to.stride, 1, from.data, 1, from.stride, columns, rows);
  for (int64_t i = 0; i < rows; i += kLanes) {
    for (int64_t j = 0; j < columns; j += kLanes) {
      char* target = element(to.data, kDtype, j * to.stride + i);
      const char* source = element(from.data, kDtype, i * from.stride + j);
      if (i + kLanes <= rows && j + kLanes <= columns) {
        transpose_piece<kDtype>(target, to.stride, source, from.stride, kLanes, kLanes);
      } else {
        transpose_piece<kDtype>(target, to.stride, source, from.stride, rows - i, columns - j);
      }
    }
  }
}

}  // namespace

void convert_rows(const MutableRows& to, const Rows& from, int64_t rows, int64_t columns,
                  Dtype precision) {
  if (to.stride == columns && from.stride == columns) {
    columns *= rows;
    rows = 1;
  }
  with_dtype(to.dtype, [&](auto to_dtype) {
    with_dtype(from.dtype, [&](auto from_dtype) {
      with_dtype(precision, [&](auto wanted) {
        constexpr Dtype kTo = decltype(to_dtype)();
        constexpr Dtype kFrom = decltype(from_dtype)();
        constexpr Dtype kRounding = rounding_for(kTo, rounding_for(kFrom, decltype(wanted)()));
        convert_rows_as<kTo, kFrom, kRounding>(to, from, rows, columns);
      });
    });
  });
}

void convert(void* to, Dtype to_dtype, const void* from, Dtype from_dtype, int64_t count,
             Dtype precision) {
  convert_rows({to, to_dtype, 0}, {from, from_dtype, 0}, 1, count, precision);
}

void transpose_rows(const MutableRows& to, const Rows& from, int64_t rows, int64_t columns) {
  if (from.dtype == Dtype::f32) return transpose_rows_as<Dtype::f32>(to, from, rows, columns);
  transpose_rows_as<Dtype::bf16>(to, from, rows, columns);
}

void transpose(const Transposition& t, const Threads& threads) {
  // Blocks of about 16 KB stay in L1 on both sides.
  const int64_t width = min(t.columns, round_up(max(64, 4096 / t.rows), kLanes));
  const int64_t height = min(t.rows, round_up(max(64, 4096 / t.columns), kLanes));
  const int64_t across = ceil_div(t.columns, width);
  const int64_t down = ceil_div(t.rows, height);
  const double vectors = double(t.batch) * round_up(t.rows, kLanes) * ceil_div(t.columns, kLanes);
  parallel(threads, workers_for(threads, 8 * vectors), t.batch * down * across, [&](Tasks& tasks) {
    for (int64_t task; (task = tasks.next()) >= 0;) {
      const int64_t base = task / (down * across) * t.rows * t.columns;
      const int64_t i = task / across % down * height;
      const int64_t j = task % across * width;
      transpose_rows({element(t.to, t.dtype, base + j * t.rows + i), t.dtype, t.rows},
                     {element(t.from, t.dtype, base + i * t.columns + j), t.dtype, t.columns},
                     min(height, t.rows - i), min(width, t.columns - j));
    }
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
