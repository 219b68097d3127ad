// An LSTM's four gates and both its states, in one pass.

#include "cpu/kernels/isa/activations.h"
#include "cpu/kernels/isa/elements.h"
#include "cpu/kernels/isa/partition.h"
#include "cpu/recurrence.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

void lstm_step(const LstmStep& shared, const Threads& threads) {
  const double vectors = double(shared.rows) * ceil_div(shared.features, kLanes);
  parallel(threads, workers_for(threads, 60 * vectors), shared.rows, [&](Tasks& tasks) {
    const LstmStep s = shared;
    for (int64_t row; (row = tasks.next()) >= 0;) {
      for (int64_t j = 0; j < s.features; j += kLanes) {
        const int64_t count = s.features - j;
        const auto raw = [&](int index) __attribute__((always_inline)) {
          return load(s.gates + (4 * row + index) * s.features + j, Dtype::f32, count);
        };
        const auto gate = [&](int index) __attribute__((always_inline)) {
          return activate<Activation::sigmoid>(raw(index), Vec{}, Vec{});
        };
        float* kept = s.cell + row * s.features + j;
        const Vec cell = gate(1) * load(kept, Dtype::f32, count) +
                         gate(0) * activate<Activation::tanh>(raw(2), Vec{}, Vec{});
        store(kept, cell, Dtype::f32, count);
        store(element(s.hidden, row, j), gate(3) * activate<Activation::tanh>(cell, Vec{}, Vec{}),
              s.hidden.dtype, count);
      }
    }
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
