// This target's entry points.

#include "cpu/table.h"

#include "cpu/target/copy.h"
#include "cpu/target/drivers.h"
#include "cpu/target/epilogue.h"
#include "cpu/target/pack.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

// Each is in the file of its name, and is called from nowhere else.
void moments(const Moments&, const Threads&);
void tail_gradient(const TailGradient&, const Threads&);
void bernoulli(Twister&, double, const MutableRows&, int64_t);
void lstm_step(const LstmStep&, const Threads&);

namespace {

void convolution(const Convolution& c, const Epilogue& epilogue, const Threads& threads) {
  if (is_depthwise(c.filter)) {
    if (!depthwise_convolution(c, epilogue, threads)) narrow_convolution(c, epilogue, threads);
  } else if (!c.winograd || !winograd_convolution(c, epilogue, threads)) {
    dense_convolution(c, epilogue, threads);
  }
}

void linear(const Linear& l, const Epilogue& epilogue, const Threads& threads) {
  if (l.outputs <= kFewOutputs && l.outputs < l.rows)
    return few_output_linear(l, epilogue, threads);
  // Transposed, 8 rows would leave half of an AVX-512 vector empty.
  const bool few = l.rows <= (uses_pairs(l.compute) ? 4 : 8);
  (few ? few_row_linear : many_row_linear)(l, epilogue, threads);
}

}  // namespace

extern const Kernels kKernels = {
    kLanes,        kNativeBf16,     is_depthwise, packed_bytes, pack,      convolution,
    linear,        product,         attention,    max_pool,     mean_pool, gate,
    layer_norm,    epilogue,        fold_norm,    transpose,    convert,   moments,
    tail_gradient, pack_transposed, bernoulli,    lstm_step};

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
