// Lamb and Lars in two passes: one for the norms, and one for the weight.

#include "cpu/kernels/rows/row_sum.h"
#include "cpu/updates.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {
namespace {

constexpr int64_t kMostPieces = 256;
// Floats whose squares are added as floats.
constexpr int64_t kBlock = 4096;

}  // namespace

void layerwise_update(const LayerwiseUpdate& shared, const Threads& threads) {
  const LayerwiseUpdate u = shared;
  const float decay = u.decay, epsilon = u.epsilon, beta1 = u.beta1, beta2 = u.beta2;
  const float rest1 = 1 - u.beta1, rest2 = 1 - u.beta2;
  const float first_factor = u.first_factor, second_factor = u.second_factor;
  const auto get = [](const float* from, int64_t count)
                       INTEL_EXT_ALWAYS { return load(from, Dtype::f32, count); };
  const auto direction = [=](int64_t i, int64_t n) INTEL_EXT_ALWAYS {
    return first_factor * get(u.first + i, n) /
               (square_root(second_factor * get(u.second + i, n)) + epsilon) +
           decay * get(u.weight + i, n);
  };
  const int64_t blocks = ceil_div(u.count, kBlock);
  const Pieces pieces(blocks, ceil_div(blocks, kMostPieces));
  const auto for_each_block = [&](const auto& body) {
    parallel(threads, workers_for(threads, 12.0 * u.count / kLanes), pieces.count,
             [&](Tasks& tasks) {
               for (int64_t piece; (piece = tasks.next()) >= 0;) {
                 for (int64_t k = 0, at = pieces[piece].first * kBlock; k < pieces[piece].count;
                      ++k, at += kBlock)
                   body(piece, at, min(kBlock, u.count - at));
               }
             });
  };

  double squares[kMostPieces][2] = {};
  for_each_block([=, &squares](int64_t piece, int64_t at, int64_t count) {
    squares[piece][0] += sum_of(count, [&](int64_t j, int64_t n) INTEL_EXT_ALWAYS {
      return get(u.weight + at + j, n) * get(u.weight + at + j, n);
    });
    squares[piece][1] += sum_of(count, [&](int64_t j, int64_t n) INTEL_EXT_ALWAYS {
      const int64_t i = at + j;
      const Vec g = get(u.gradient + i, n);
      if (!u.second) return g * g;
      store(u.first + i, beta1 * get(u.first + i, n) + rest1 * g, Dtype::f32, n);
      store(u.second + i, beta2 * get(u.second + i, n) + rest2 * g * g, Dtype::f32, n);
      const Vec d = direction(i, n);
      return d * d;
    });
  });
  for (int64_t piece = 1; piece < pieces.count; ++piece)
    squares[0][0] += squares[piece][0], squares[0][1] += squares[piece][1];
  const double size = __builtin_sqrt(squares[0][0]), length = __builtin_sqrt(squares[0][1]);
  const double ratio =
      u.second ? size / length : u.trust * size / (length + u.decay * size + u.epsilon);
  const float rate = u.rate * (size == 0 || length == 0 ? 1 : ratio);

  for_each_block([=](int64_t, int64_t at, int64_t count) {
    for (int64_t i = at, end = at + count; i < end; i += kLanes) {
      const int64_t n = end - i;
      const Vec weight = get(u.weight + i, n);
      const Vec step =
          u.second ? rate * direction(i, n)
                   : beta1 * get(u.first + i, n) + rate * (get(u.gradient + i, n) + decay * weight);
      if (!u.second) store(u.first + i, step, Dtype::f32, n);
      store(u.weight + i, weight - step, Dtype::f32, n);
    }
  });
}

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
