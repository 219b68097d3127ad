// DLRM's pairwise dot products: for each sample, the lower triangle of its rows times themselves.

#include "cpu/embedding.h"
#include "cpu/kernels/isa/copy.h"
#include "cpu/kernels/matmul/operands.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

void interaction(const Interaction& n, const Threads& threads) {
  constexpr int64_t kWidth = 2 * kLanes;
  const int64_t stride = staged_stride(n.features), pairs = n.count * (n.count - 1) / 2;
  const int64_t sums_stride = round_up(n.count, kWidth);
  const double cycles = double(n.samples) * (pairs + 8 * n.count) * ceil_div(n.features, kLanes);
  parallel(threads, workers_for(threads, cycles), n.samples, [&](Tasks& tasks) {
    float *rows, *panel, *sums, *triangle;
    carve_scratch([&](const auto& take) {
      take(rows, n.count * stride * sizeof(float));
      take(panel, n.features * kWidth * sizeof(float));
      take(sums, n.count * sums_stride * sizeof(float));
      take(triangle, (pairs + kLanes) * sizeof(float));
    });
    for (int64_t sample; (sample = tasks.next()) >= 0;) {
      for (int64_t i = 0; i < n.count; ++i) {
        const Rows& input = n.inputs[i];
        const char* next = element(input, min(sample + 1, n.samples - 1), 0);
        for (int64_t at = 0; at < n.features * size_of(input.dtype); at += kCacheLine)
          __builtin_prefetch(next + at, 0, 2);
        convert(rows + i * stride, Dtype::f32, element(input, sample, 0), input.dtype, n.features,
                Dtype::f32);
      }
      for (int64_t j = 0; j + 1 < n.count; j += kWidth) {
        const int64_t count = min(kWidth, n.count - 1 - j), width = round_up(count, kLanes);
        stage_panel({rows + j * stride, Dtype::f32, count, n.features, stride, 1}, panel, width);
        multiply_strip({rows + (j + 1) * stride, stride * kStepBytes, n.count - j - 1, n.features,
                        panel, width, false, sums + (j + 1) * sums_stride + j, sums_stride, false});
      }
      // Each row overwrites what the one before it wrote past its end.
      for (int64_t i = 1; i < n.count; ++i) {
        for (int64_t j = 0; j < i; j += kLanes)
          store(triangle + i * (i - 1) / 2 + j, load(sums + i * sums_stride + j));
      }
      convert(element(n.out, sample, 0), n.out.dtype, rows, Dtype::f32, n.features, Dtype::f32);
      convert(element(n.out, sample, n.features), n.out.dtype, triangle, Dtype::f32, pairs,
              Dtype::f32);
    }
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
