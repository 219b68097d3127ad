// A layer and its tail that stand for a model's separate stock calls, whatever the operands are.
#pragma once

#include <ATen/DimVector.h>

#include "ops/calls.h"

namespace intel_ext::ops {

// How the model wrote those calls. The ops' `as_written` is a sum of these, and archives hold it.
enum Written : int64_t {
  kAsWritten = 1,
  kBeforeFirst = 2,    // before + y
  kBeforeInPlace = 4,  // y += before
  kAfterFirst = 8,
  kAfterInPlace = 16,
  kNormPromotes = 32,    // it is written out in tensor ops
  kSamePadding = 64,     // in place of `padding`
  kResetsStrides = 128,  // a result of one channel or one pixel gets the strides of channels-first
  kNarrowResult = 256,   // it may stay in `dtype`, since only we read it
  kNarrowInput = 512,    // the input may be such a result, and then stands for a float32 one
  kAutocast = 1024,      // `dtype` is autocast's, and not just a wish
  kScriptAutocast = 2048,  // TorchScript's, in which sums, products, GELU and softplus are float32
  kOwnsWeight = 4096,      // a lowered program's own, for `adopt_weight`
  kOpenEnded = 8192,       // a trace's: the TorchScript pass may take what the tracer left
};

// How many `torch.autocast` regions this thread is in, whether they turn it on or off.
INTEL_EXT_API int autocast_depth();

// Whether this thread is in such a region that leaves autocast off for the device.
INTEL_EXT_API bool autocast_is_turned_off(at::DeviceType device);

// Activation checkpointing repeats a call in the backward pass, inside regions of its own that are
// turned off. There only those nested deeper than this count, by default none.
INTEL_EXT_API std::optional<int>& region_floor();

// Has `policy.dtype` and `written` say what autocast now does to the layer.
INTEL_EXT_API void apply_autocast(Layer& layer, int64_t& written, bool in_script);

class INTEL_EXT_API WrittenCall {
 public:
  // `geometry` is null for a linear layer.
  WrittenCall(const Layer& layer, const Geometry* geometry, int64_t written);
  WrittenCall(const WrittenCall&) = delete;

  // Whether the op takes such operands. That is left to the caller of a quantized layer.
  bool operands_fit() const;
  // Whether the op, given `layer()` and `geometry()`, does what the stock calls do.
  bool tail_fits() const;
  const Layer& layer() const { return layer_; }
  const Geometry& geometry() const { return *geometry_; }
  bool must_reset_strides(const at::Tensor& result) const;
  bool drops_channels_last() const { return drops_channels_last_; }
  // Of the convolution alone, for operands that are not fake.
  bool stock_is_channels_last() const;

  // The last step as a stock call, on the result of the others.
  at::Tensor in_steps() const;

 private:
  bool has(Written flag) const { return written_ & flag; }
  int64_t rank() const { return layer_.operands.weight.dim(); }
  c10::SymInt outputs() const;
  void choose_dtypes();
  void spell_out_padding();
  void follow_stocks_backend();
  at::Tensor stock_layer() const;
  at::Tensor stock_norm(const at::Tensor& y) const;
  at::Tensor stock_activation(at::Tensor y) const;

  Layer layer_;
  std::optional<Geometry> geometry_;
  int64_t written_;
  std::optional<at::ScalarType> wish_;
  at::DimVector padding_;
  bool drops_channels_last_ = false;
};

// The ops, through the dispatcher, with their `as_written`.
INTEL_EXT_API at::Tensor call_as_written(const Layer& layer, const Geometry* geometry,
                                         int64_t written);

// Whether its elements simply lie in its storage.
inline bool is_strided(const at::Tensor& t) { return t.layout() == at::kStrided && !t.is_nested(); }

}  // namespace intel_ext::ops
