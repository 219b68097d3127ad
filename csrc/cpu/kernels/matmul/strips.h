// The outputs of a stage's layers, cut into strips for the threads.
#pragma once

#include "cpu/kernels/isa/partition.h"
#include "cpu/stage.h"

namespace intel_ext::cpu::INTEL_EXT_TARGET {

template <class Layer>
struct Strips {
  Strips(const StageOf<Layer>& stage, int64_t width) : stage(stage) { cut(width); }

  void cut(int64_t new_width) {
    width = new_width;
    outputs = count = 0;
    for (int64_t i = 0; i < stage.count; ++i) {
      outputs += stage.layers[i].outputs;
      if (i == 0 || !stage.is_chained) count += ceil_div(stage.layers[i].outputs, width);
    }
  }

  // Calls `body(layer, outputs)` until it returns false. A chain's strip is that of each layer in
  // turn.
  template <class Body>
  bool visit(int64_t strip, const Body& body) const {
    for (int64_t i = 0; i < stage.count && strip >= 0; ++i) {
      const int64_t left = stage.layers[i].outputs - strip * width;
      if (left > 0 && !body(i, Span{strip * width, min(width, left)})) return false;
      if (!stage.is_chained) strip -= ceil_div(stage.layers[i].outputs, width);
    }
    return true;
  }

  const StageOf<Layer>& stage;
  int64_t width;
  int64_t outputs = 0;
  int64_t count = 0;
};

}  // namespace intel_ext::cpu::INTEL_EXT_TARGET
