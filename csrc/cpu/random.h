// The state of torch's generator on the CPU.
#pragma once

#include <cstdint>

namespace intel_ext::cpu {

// Matsumoto and Nishimura's MT19937.
struct Twister {
  static constexpr int kWords = 624;
  uint32_t words[kWords];
  int next;  // the word to be drawn next; kWords if all are used up
};

}  // namespace intel_ext::cpu
