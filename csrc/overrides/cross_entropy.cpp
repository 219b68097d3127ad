// Cross-entropy over many classes. One pass makes the losses and the probabilities, and one the
// gradient, where stock takes four.

#include <ATen/ops/_softmax_backward_data.h>
#include <ATen/ops/where.h>

#include "cpu/normalization.h"
#include "cpu/table.h"
#include "ops/autograd/node.h"
#include "overrides/kernels.h"

namespace intel_ext::overrides {
namespace {

using namespace ops;

// With fewer elements, stock's few calls cost less than ours.
constexpr int64_t kFewestLogits = 64 << 10;

}  // namespace

// The probabilities are a result so that a backward pass that reads them can be differentiated.
struct CrossEntropy : torch::autograd::Function<CrossEntropy> {
  // `targets` is [row, 1], and any class where the row is not `counted`.
  static variable_list forward(AutogradContext* context, const at::Tensor& logits,
                               const at::Tensor& targets, const at::Tensor& counted) {
    const NodeScope scope;
    keep_gradients_undefined(context);
    const at::Tensor probabilities = empty_result(logits.sizes(), at::kFloat);
    const at::Tensor logs = empty_result({logits.size(0), 2}, at::kFloat);
    kernels().softmax({logits.const_data_ptr(), probabilities.mutable_data_ptr(), cpu::Dtype::f32,
                       logits.size(0), logits.size(1), logs.mutable_data_ptr<float>()},
                      threads());
    const at::Tensor losses =
        logs.select(1, 0).sub(logits.gather(1, targets).squeeze(1)).add(logs.select(1, 1));
    context->save_for_backward({probabilities, targets, counted});
    return {at::where(counted, losses, 0), probabilities};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const NodeScope scope;
    const variable_list saved = context->get_saved_variables();
    at::Tensor found;
    if (gradients[0].defined()) {
      const at::Tensor factors = at::where(saved[2], gradients[0], 0).unsqueeze(1);
      found = saved[0].mul(factors).scatter_add_(1, saved[1], factors.neg());
    }
    if (gradients[1].defined()) {
      const at::Tensor more = at::_softmax_backward_data(gradients[1], saved[0], 1, at::kFloat);
      found = found.defined() ? found.add(more) : more;
    }
    return {found, {}, {}};
  }
};

OptionalTensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                             const OptionalTensor& weight, int64_t reduction, c10::SymInt ignored,
                             double smoothing) {
  if (!is_plain(logits) || logits.dim() != 2 || logits.scalar_type() != at::kFloat ||
      !logits.is_contiguous() || logits.numel() < kFewestLogits || !needs_gradient(logits) ||
      !is_plain_index(targets) || targets.sizes() != at::IntArrayRef{logits.size(0)} ||
      given(weight) || smoothing != 0) {
    return {};
  }
  const int64_t idle = ignored.expect_int();
  int64_t count = 0;
  for (const int64_t target : std::span(targets.const_data_ptr<int64_t>(), targets.numel())) {
    if (target != idle && (target < 0 || target >= logits.size(1))) return {};
    count += target != idle;
  }
  if (count == 0) return {};
  INTEL_EXT_RECORD("cross_entropy");
  const at::Tensor counted = targets.ne(idle);
  const at::Tensor losses =
      CrossEntropy::apply(logits, targets.mul(counted).unsqueeze(1), counted)[0];
  if (reduction == at::Reduction::None) return losses;
  return reduction == at::Reduction::Mean ? losses.sum().div(count) : losses.sum();
}

}  // namespace intel_ext::overrides
