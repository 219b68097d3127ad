// What the kernel of the Lamb and Lars optimizers computes, for one parameter.
#pragma once

#include <cstdint>

namespace intel_ext::cpu {

// With moments, Lamb's step:
//
//   first = lerp(gradient, first, beta1),   second = lerp(gradient^2, second, beta2)
//   direction = first_factor first / (sqrt(second_factor second) + epsilon) + decay weight
//   weight -= rate direction |weight| / |direction|
//
// Without a `second`, that of Lars:
//
//   ratio = trust |weight| / (|gradient| + decay |weight| + epsilon)
//   first = beta1 first + rate ratio (gradient + decay weight)
//   weight -= first
//
// Where either norm is zero, the whole ratio is taken for 1.
struct LayerwiseUpdate {
  float* weight;
  const float* gradient;
  float* first;
  float* second;
  int64_t count;
  double rate, decay, epsilon, beta1, beta2, first_factor, second_factor, trust;
};

}  // namespace intel_ext::cpu
