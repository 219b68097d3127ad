// All that an op's choices may depend on in a value, and where its elements lie.
#pragma once

#include "program/graph.h"

namespace intel_ext::program {

bool holds_tensor(const IValue& value);

// Whether a literal is the tensor that a trace makes of a number.
bool is_traced_number(const IValue& value);

class Stamp {
 public:
  enum class Change {
    none,
    some,
    unfit,  // it is no plain CPU tensor, number or list of such
  };

  Change update(const IValue& value);

 private:
  bool note(const IValue& value);
  void note(int64_t fact);

  c10::SmallVector<int64_t, 13> facts_;  // enough for an image
  size_t next_ = 0;
  bool differs_ = false;
};

}  // namespace intel_ext::program
