// Multiplies by a dropout's mask, which has a bit for each element.

#include "cpu/kernels/isa/elements.h"
#include "cpu/kernels/isa/partition.h"
#include "cpu/random.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

void dropout(const Dropout& shared, const Threads& threads) {
  constexpr int64_t kPiece = 8192;
  const int workers = workers_for(threads, 4.0 * shared.count / kLanes);
  parallel(threads, workers, ceil_div(shared.count, kPiece), [&](Tasks& tasks) {
    with_dtype(shared.dtype, [&tasks, d = shared](auto dtype) {
      const Ints places = (Ints{} + 1) << lane_numbers();
      const auto vector = [&](int64_t i, int64_t count) INTEL_EXT_ALWAYS {
        uint16_t bits;
        __builtin_memcpy(&bits, d.kept + (i >> 3), sizeof bits);
        const Vec factor = (places & (bits >> (i & 7))) != 0 ? splat(d.factor) : Vec{};
        const Vec x = d.input ? load(element(d.input, dtype, i), dtype, count) : splat(1);
        store(element(d.out, dtype, i), x * factor, dtype, count);
      };
      for (int64_t task; (task = tasks.next()) >= 0;) {
        int64_t i = task * kPiece;
        const int64_t end = min(d.count, i + kPiece);
        for (; i + kLanes <= end; i += kLanes) vector(i, kLanes);
        if (i < end) vector(i, end - i);
      }
    });
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
