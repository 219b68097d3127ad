// Lends the state of one of torch's generators to the kernels.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "cpu/random.h"

namespace intel_ext::ops {

inline void with_twister(at::CPUGeneratorImpl& generator,
                         c10::function_ref<void(cpu::Twister&)> draw) {
  const std::lock_guard lock(generator.mutex_);
  at::mt19937 engine = generator.engine();
  at::mt19937_data_pod data = engine.data();
  // Torch counts the words that are left, plus one.
  cpu::Twister twister = {{}, cpu::Twister::kWords + 1 - data.left_};
  std::ranges::copy(data.state_, twister.words);
  draw(twister);
  std::ranges::copy(twister.words, data.state_.begin());
  data.next_ = twister.next;
  data.left_ = cpu::Twister::kWords + 1 - twister.next;
  engine.set_data(data);
  generator.set_engine(engine);
}

}  // namespace intel_ext::ops
