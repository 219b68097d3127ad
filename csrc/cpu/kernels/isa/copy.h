// Copies that change precision or transpose.
#pragma once

#include "cpu/kernels/isa/elements.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

// Each element is rounded to `precision` on the way.
void convert_rows(const MutableRows& to, const Rows& from, int64_t rows, int64_t columns,
                  Dtype precision);
void convert(void* to, Dtype to_dtype, const void* from, Dtype from_dtype, int64_t count,
             Dtype precision);

// to[j][i] = from[i][j], for i below `rows` and j below `columns`. Between fp32 rows it moves bits
// unchanged, so pairs of bf16 may pass as floats.
void transpose_rows(const MutableRows& to, const Rows& from, int64_t rows, int64_t columns);
void transpose(const Transposition& transposition, const Threads& threads);

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
