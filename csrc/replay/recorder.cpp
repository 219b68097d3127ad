#include "replay/recorder.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "cpu/runtime.h"
#include "overrides/overrides.h"

namespace intel_ext::replay {
namespace {

// A block with larger results than this spends no time on anything but its kernels.
constexpr int64_t kLargestWorkspace = 64 << 20;

// Stock ops that touch no element themselves: views, and ops that only call others.
constexpr std::string_view kIdleOps[] = {"_reshape_alias",
                                         "_unsafe_view",
                                         "adaptive_avg_pool2d",
                                         "alias",
                                         "as_strided",
                                         "as_strided_",
                                         "chunk",
                                         "contiguous",
                                         "dropout",
                                         "expand",
                                         "expand_as",
                                         "flatten",
                                         "group_norm",
                                         "layer_norm",
                                         "linear",
                                         "matmul",
                                         "narrow",
                                         "permute",
                                         "reshape",
                                         "scaled_dot_product_attention",
                                         "select",
                                         "slice",
                                         "softmax",
                                         "split",
                                         "split_with_sizes",
                                         "squeeze",
                                         "t",
                                         "to",
                                         "transpose",
                                         "unbind",
                                         "unsqueeze",
                                         "view"};

// Our ops and the overrides tell the witness themselves what they do.
std::unique_ptr<at::ObserverContext> watch_op(const at::RecordFunction& op) {
  const std::string_view name = op.name();
  const bool known = name.starts_with("intel_ext::") ||
                     (name.starts_with("aten::") && std::ranges::count(kIdleOps, name.substr(6))) ||
                     overrides::is_overridden({op.name(), op.overload_name()});
  if (!known && ops::witness()) ops::witness()->saw_other_work();
  return nullptr;
}

}  // namespace

bool Recorder::may_skip_ops() {
  return !c10::GradMode::is_enabled() && at::isRecordFunctionEnabled() && !at::hasCallbacks() &&
         !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
}

Recorder::Recorder(c10::ArrayRef<at::Tensor> inputs, c10::ArrayRef<at::Tensor> stored)
    : inputs_(inputs.size()),
      callback_(at::addThreadLocalCallback(
          at::RecordFunctionCallback(watch_op).scopes({at::RecordScope::FUNCTION}))) {
  ops::witness() = this;
  for (const at::Tensor& tensor : stored) add(tensor, Recording::kAbsolute);
  for (int32_t i = 0; i < inputs_; ++i) {
    // Inputs that share memory now may not do so next time.
    inputs_overlap_ |= add(inputs[i], Recording::kWorkspace + 1 + i);
    buffers_.back().offset = -inputs[i].storage_offset() * inputs[i].element_size();
  }
}

Recorder::~Recorder() {
  ops::witness() = nullptr;
  at::removeCallback(callback_);
}

bool Recorder::add(const at::Tensor& tensor, int32_t base) {
  const char* start = static_cast<const char*>(tensor.storage().data());
  const int64_t bytes = tensor.storage().nbytes();
  auto first = by_start_.lower_bound(start);
  if (const int32_t earlier = find(start); earlier >= 0)
    first = by_start_.find(buffers_[earlier].start);
  const auto end = by_start_.lower_bound(start + bytes);
  const bool overlaps = bytes > 0 && first != end;
  if (overlaps) by_start_.erase(first, end);
  if (bytes > 0) by_start_[start] = buffers_.size();
  buffers_.push_back({start, bytes, base});
  return overlaps;
}

int32_t Recorder::find(const void* address) const {
  const char* at = static_cast<const char*>(address);
  const auto after = by_start_.upper_bound(at);
  if (after == by_start_.begin()) return -1;
  const auto [start, index] = *std::prev(after);
  return at < start + buffers_[index].bytes ? index : -1;
}

void Recorder::saw_result(const at::Tensor& result) { add(result, Recording::kWorkspace); }

void Recorder::saw_kept_copy(const at::Tensor& weight, const at::Tensor& copy) {
  if (!copy.has_storage()) return saw_other_work();  // oneDNN's
  // The next call's input would have another copy.
  const int32_t owner = find(weight.storage().data());
  failed_ |= owner < 0 || buffers_[owner].base != Recording::kAbsolute;
  add(copy, Recording::kAbsolute);
  recording_->kept_copies_.emplace_back(copy.getIntrusivePtr());
}

void Recorder::saw_step(const ops::Step& step) {
  const int64_t index = recording_->steps_.size();
  ops::for_each_pointer(recording_->steps_.emplace_back(step), [&](const void*& pointer) {
    const int32_t found = buffer_of_.emplace_back(pointer ? find(pointer) : -1);
    failed_ |= pointer && found < 0;
    if (found < 0) return;
    Buffer& buffer = buffers_[found];
    if (buffer.first_step < 0) buffer.first_step = index;
    buffer.last_step = index;
  });
}

// Each result takes the lowest offset that is free while it lives, which is likeliest to be cached.
void Recorder::lay_out_workspace() {
  std::vector<const Buffer*> placed;  // by offset
  for (Buffer& buffer : buffers_) {
    if (buffer.base != Recording::kWorkspace || buffer.first_step < 0) continue;
    for (const Buffer* other : placed) {
      if (other->last_step < buffer.first_step || other->first_step > buffer.last_step) continue;
      if (buffer.offset + buffer.bytes <= other->offset) break;
      const int64_t end = other->offset + other->bytes + cpu::kCacheLine - 1;
      buffer.offset = std::max(buffer.offset, end / cpu::kCacheLine * cpu::kCacheLine);
    }
    placed.insert(std::ranges::upper_bound(placed, buffer.offset, {}, &Buffer::offset), &buffer);
    recording_->workspace_bytes_ =
        std::max(recording_->workspace_bytes_, buffer.offset + buffer.bytes);
  }
}

std::shared_ptr<Recording> Recorder::finish(c10::ArrayRef<at::Tensor> outputs) {
  if (failed_ || inputs_overlap_) return nullptr;
  for (const at::Tensor& t : outputs) {
    // Each must be a result with memory of its own.
    const int32_t found = find(t.storage().data());
    if (found < 0 || buffers_[found].base != Recording::kWorkspace) return nullptr;
    buffers_[found].base = Recording::kWorkspace + 1 + inputs_ + recording_->outputs_.size();
    const int64_t elements = (buffers_[found].bytes + t.element_size() - 1) / t.element_size();
    recording_->outputs_.push_back({at::DimVector(t.sizes()), at::DimVector(t.strides()),
                                    t.storage_offset(), elements, t.scalar_type()});
  }
  lay_out_workspace();
  if (recording_->workspace_bytes_ > kLargestWorkspace) return nullptr;

  const int32_t* found = buffer_of_.data();
  for (ops::Step& step : recording_->steps_) {
    ops::for_each_pointer(step, [&](const void*& pointer) {
      const Buffer* buffer = *found < 0 ? nullptr : &buffers_[*found];
      ++found;
      if (recording_->bases_.emplace_back(buffer ? buffer->base : Recording::kAbsolute) ==
          Recording::kAbsolute)
        return;
      pointer = reinterpret_cast<const void*>(static_cast<const char*>(pointer) - buffer->start +
                                              buffer->offset);
    });
  }
  return recording_;
}

}  // namespace intel_ext::replay
