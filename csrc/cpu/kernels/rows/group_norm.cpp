// GroupNorm, a group at a time, in three passes, of which the last two find it in the cache.

#include "cpu/kernels/isa/elements.h"
#include "cpu/kernels/rows/row_moments.h"
#include "cpu/normalization.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

template <Dtype kDtype>
void normalize_group(const GroupNorm n, int64_t group) {
  const int64_t length = n.channels * n.pixels;
  const char* input = element(n.input, kDtype, group * length);
  char* out = element(n.out, kDtype, group * length);
  const auto value = [&](int64_t j, int64_t count) INTEL_EXT_ALWAYS {
    return load(element(input, kDtype, j), kDtype, count);
  };
  const RowMoments moments = moments_of(length, value);
  const float mean = n.mean[group] = moments.mean;
  const float inverse = n.inverse_deviation[group] =
      1 / __builtin_sqrtf(moments.variance + n.epsilon);
  for (int64_t c = 0; c < n.channels; ++c) {
    const int64_t channel = group % n.groups * n.channels + c, end = (c + 1) * n.pixels;
    const float scale = inverse * n.weight[channel], shift = n.bias[channel];
    const auto vector = [&](int64_t j, int64_t count) INTEL_EXT_ALWAYS {
      store(element(out, kDtype, j), (value(j, count) - mean) * scale + shift, kDtype, count);
    };
    int64_t j = c * n.pixels;
    for (; j + kLanes <= end; j += kLanes) vector(j, kLanes);
    if (j < end) vector(j, end - j);
  }
}

}  // namespace

void group_norm(const GroupNorm& n, const Threads& threads) {
  const int64_t groups = n.batch * n.groups;
  const double vectors = double(groups) * n.channels * ceil_div(n.pixels, kLanes);
  parallel(threads, workers_for(threads, 8 * vectors), groups, [&](Tasks& tasks) {
    with_dtype(n.dtype, [&](auto dtype) {
      for (int64_t group; (group = tasks.next()) >= 0;)
        normalize_group<decltype(dtype)::kDtype>(n, group);
    });
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
