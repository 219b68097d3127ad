// A block's kernel calls for one shape of input, to be made again without Python, the dispatcher,
// checks or allocations. Those are a fifth of a small model's time.
//
// Steps hold no values, only addresses: of inputs, of the model's own tensors, of kept copies of
// its weights, and of results. So a recording stays right for as long as those lie where they did.
#pragma once

#include "ops/steps.h"

namespace intel_ext::replay {

using Tensors = c10::SmallVector<at::Tensor, 4>;

class INTEL_EXT_API Recording {
 public:
  // Whether kept copies and routes are as they were.
  bool is_current() const { return changes_ == ops::changes(); }

  // The inputs must have the recorded sizes, strides and dtypes, and the model's tensors their
  // addresses too. Returns nothing, having had no effect, if the block must run as usual.
  std::optional<Tensors> replay(c10::ArrayRef<at::Tensor> inputs,
                                c10::function_ref<void()> after_step) const;

 private:
  friend class Recorder;

  // A step's pointer is an address, or an offset from one of these.
  static constexpr int32_t kAbsolute = -1;
  static constexpr int32_t kWorkspace = 0;  // then each input, then each output

  struct Output {
    at::DimVector sizes;
    at::DimVector strides;
    int64_t offset;    // in elements
    int64_t elements;  // of its storage
    at::ScalarType dtype;
  };

  std::vector<ops::Step> steps_;
  std::vector<int32_t> bases_;  // of each pointer of each step
  int64_t workspace_bytes_ = 0;
  std::vector<Output> outputs_;
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> kept_copies_;
  uint64_t changes_ = ops::changes();
};

}  // namespace intel_ext::replay
