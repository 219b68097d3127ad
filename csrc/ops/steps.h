// One call of a CPU kernel, as plain data. Every kernel that makes a result is launched through
// here, so that a block's calls can be recorded and made again.
#pragma once

#include <c10/util/FunctionRef.h>

#include <variant>

#include "cpu/isa.h"
#include "cpu/quantized.h"
#include "ops/calls.h"

namespace intel_ext::ops {

// An epilogue whose values for each channel are still the layer's own. They are folded into a scale
// and a shift on every run, which takes about a microsecond and can never be stale.
struct Tail {
  cpu::Epilogue epilogue;
  int64_t channels = 0;
  cpu::Rows bias, mean, variance, norm_weight, norm_bias, slope;  // one row each, or no data
  bool shares_slope = false;
  float epsilon = 0;
};

// Sums that another library made.
struct Sums {
  cpu::Rows sums;
  int64_t rows;
};

struct Pool {
  void (*cpu::Kernels::*kernel)(const cpu::Pooling&, const cpu::Threads&);
  cpu::Pooling pooling;
};

struct Step {
  std::variant<cpu::Convolution, cpu::Linear, cpu::Product, Sums, cpu::IntegerConvolution,
               cpu::WeightOnlyLinear, cpu::Rounding, cpu::Attention, Pool, cpu::LayerNorm,
               cpu::Transposition>
      work;
  Tail tail = {};  // for the first six
};

// Returns false if the kernel has given up, and stock must do the work.
bool run(const Step& step);

// How this thread's last convolution or linear layer made its sums. Asking forgets it.
INTEL_EXT_API cpu::Method take_last_method();

// The same as `run`, and tells this thread's witness.
bool launch(const Step& step);

// Visits the same fields in the same order for any step of a kind, null or not.
void for_each_pointer(Step& step, c10::function_ref<void(const void*&)> visit);

struct INTEL_EXT_API Witness {
  virtual void saw_step(const Step& step) = 0;
  virtual void saw_result(const at::Tensor& result) = 0;  // as it is allocated
  virtual void saw_kept_copy(const at::Tensor& weight, const at::Tensor& copy) = 0;
  virtual void saw_other_work() = 0;

 protected:
  ~Witness() = default;
};

// This thread's, or null.
Witness*& witness();

// Counts the events after which the same call may take other steps: a copy of a weight was
// made or dropped, or a route was forced.
INTEL_EXT_API uint64_t changes();
void note_change();

}  // namespace intel_ext::ops
