// The one way into a CPU kernel. An op asks its emitter for results and packed weights, and hands
// it each kernel call as a step. Called through the dispatcher, that is all. As a node of a
// program, its steps are also kept, to run again while its operands lie where they did.
//
// So a function that takes an emitter touches elements only in steps, or else calls `once`.
#pragma once

#include <functional>
#include <span>

#include "runtime/weight_cache.h"

namespace intel_ext::ops {

struct HeldBack;

// The steps of one op on given operands. They hold addresses, and no tensors or values.
struct INTEL_EXT_API Steps {
  std::vector<std::function<bool()>> calls;
  c10::SmallVector<Ticket, 1> weights;

  // False if a weight has changed or a kernel has given up. The op must then run anew.
  bool repeat() const;
};

class INTEL_EXT_API Emitter {
 public:
  // Keeps nothing, and takes results from the pool.
  static Emitter& at_once();

  // Results go into `place` while they fit.
  Emitter(Steps* steps, std::span<char> place, bool in_script)
      : in_script(in_script), steps_(steps), has_only_steps_(steps), place_(place) {}
  Emitter(const Emitter&) = delete;

  at::Tensor result(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype);
  at::Tensor result(at::IntArrayRef sizes, at::ScalarType dtype);

  // `prepared_weight`.
  at::Tensor weight(const at::Tensor& weight, const Form& form, bool keep,
                    c10::function_ref<at::Tensor()> make);

  // Runs `step`, which captures by value. It may return false, to say that its kernel gave up.
  template <class Step>
  bool launch(Step step) {
    if constexpr (std::is_void_v<decltype(step())>) {
      return launch([step] { return step(), true; });
    } else {
      has_launched_ = true;
      if (!step()) return once(), false;
      if (steps_) steps_->calls.emplace_back(std::move(step));
      return true;
    }
  }

  // The op does work outside its steps, so they are not to be repeated.
  void once() { steps_ = nullptr, has_only_steps_ = false; }

  // For what a stock op made of `source`: a view, or else a copy.
  at::Tensor view_or_copy(at::Tensor made, const at::Tensor& source) {
    if (has_only_steps_ && !made.is_alias_of(source)) once();
    return made;
  }

  bool can_repeat() const { return steps_; }
  bool has_only_steps() const { return has_only_steps_; }
  bool has_worked() const { return has_launched_ || !has_only_steps_; }
  int64_t wanted_bytes() const { return wanted_; }

  const bool in_script;           // TorchScript's autocast has rules of its own
  HeldBack* held_back = nullptr;  // if given, a weight-only layer puts its step there
  bool is_among_rounded = false;  // the layers around the op are no more exact than bf16

 private:
  Steps* steps_;
  bool has_only_steps_;
  bool has_launched_ = false;
  std::span<char> place_;
  int64_t wanted_ = 0;
};

}  // namespace intel_ext::ops
