// mm, bmm and addmm.

#include "cpu/table.h"
#include "ops/bound_epilogue.h"
#include "ops/checks.h"
#include "ops/onednn.h"
#include "ops/route.h"
#include "overrides/kernels.h"

namespace intel_ext::overrides {
namespace {

// Below this many multiplications in a matrix, setting up costs us more than we gain.
constexpr double kFewestProducts = 32 * 32 * 32;

std::optional<cpu::Matrices> matrices(const at::Tensor& t) {
  const int64_t row_stride = t.stride(-2), column_stride = t.size(-1) == 1 ? 1 : t.stride(-1);
  if (row_stride != 1 && column_stride != 1) return {};
  return cpu::Matrices{t.const_data_ptr(), t.dim() == 3 ? t.stride(0) : 0, row_stride,
                       column_stride};
}

OptionalTensor multiply(Emitter& emit, int64_t rank, const at::Tensor& left,
                        const at::Tensor& right, const OptionalTensor& addend,
                        std::string_view activation) {
  const at::ScalarType dtype = left.scalar_type();
  if (!is_readable(left, dtype) || !is_readable(right, dtype) || left.dim() != rank ||
      right.dim() != rank || left.size(-1) != right.size(-2) ||
      (rank == 3 && left.size(0) != right.size(0)) || !ops::takes_products(dtype) ||
      !is_left_by_autocast(left)) {
    return {};
  }
  const int64_t rows = left.size(-2), inner = left.size(-1), columns = right.size(-1);
  const auto a = matrices(left), b = matrices(right);
  if (!a || !b) return {};
  const bool is_linear = rank == 2 && a->column_stride == 1 && b->row_stride == 1;
  // A thin product does not pay for staging its other operand, unless stock crawls in its dtype.
  const bool thin = !is_linear && std::min({rows, inner, columns}) < 12;
  if ((thin || double(rows) * inner * columns < kFewestProducts) &&
      (dtype == at::kFloat || ops::onednn::computes_natively(dtype))) {
    return {};
  }

  at::DimVector sizes(left.sizes());
  sizes.back() = columns;
  ops::Layer layer;
  layer.epilogue.activation = activation;
  if (addend) {
    if (!is_readable(*addend, dtype) ||
        !ops::broadcasts_to(addend->sym_sizes(), c10::fromIntArrayRefSlow(sizes))) {
      return {};
    }
    const bool is_bias = addend->dim() == 1 && addend->size(0) == columns;
    (is_bias ? layer.operands.bias : layer.epilogue.before) = addend;
  }

  INTEL_EXT_RECORD("product");
  at::Tensor out = emit.result(sizes, dtype);
  const ops::BoundEpilogue epilogue(ops::kLinear, layer, out, rank - 1, emit);
  const cpu::Dtype kind = ops::dtype_of(dtype);
  if (is_linear) {
    const cpu::Linear linear = {{a->data, kind, a->row_stride},
                                {b->data, kind, b->column_stride},
                                rows,
                                inner,
                                columns,
                                kind};
    emit.launch([linear, tail = epilogue.get()] {
      ops::last_method() = ops::kernels().linear(linear, tail.folded(), threads());
    });
  } else {
    const cpu::Product product = {*a, *b, kind, rank == 3 ? left.size(0) : 1, rows, inner, columns};
    emit.launch([product, tail = epilogue.get()] {
      ops::kernels().product(product, tail.folded(), threads());
    });
  }
  return out;
}

bool is_one(const at::Scalar& factor) { return !factor.isComplex() && factor.toDouble() == 1; }

}  // namespace

OptionalTensor mm(Emitter& emit, const at::Tensor& left, const at::Tensor& right) {
  return multiply(emit, 2, left, right, {}, "none");
}

OptionalTensor bmm(Emitter& emit, const at::Tensor& left, const at::Tensor& right) {
  return multiply(emit, 3, left, right, {}, "none");
}

OptionalTensor addmm(Emitter& emit, const at::Tensor& addend, const at::Tensor& left,
                     const at::Tensor& right, const at::Scalar& beta, const at::Scalar& alpha) {
  if (!is_one(beta) || !is_one(alpha)) return {};
  return multiply(emit, 2, left, right, addend, "none");
}

OptionalTensor addmm_activation(Emitter& emit, const at::Tensor& addend, const at::Tensor& left,
                                const at::Tensor& right, const at::Scalar& beta,
                                const at::Scalar& alpha, bool gelu) {
  if (!is_one(beta) || !is_one(alpha)) return {};
  return multiply(emit, 2, left, right, addend, gelu ? "gelu" : "relu");
}

const ops::Row kProductRows[] = {{"aten::mm", mm}, {"aten::bmm", bmm}, {"aten::addmm", addmm}};

}  // namespace intel_ext::overrides
