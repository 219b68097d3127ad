// Watches one ordinary call of a block, and makes a `Recording` of it if our kernels did all the
// work.
#pragma once

#include <ATen/record_function.h>

#include <map>

#include "replay/recording.h"

namespace intel_ext::replay {

class INTEL_EXT_API Recorder final : ops::Witness {
 public:
  // Whether nothing on this thread needs to see ops one by one: no autograd, profiler or recorder.
  static bool may_skip_ops();

  // Watches this thread until it is destroyed. `stored` are the model's tensors that the block
  // reads.
  Recorder(c10::ArrayRef<at::Tensor> inputs, c10::ArrayRef<at::Tensor> stored);
  ~Recorder();
  Recorder(const Recorder&) = delete;

  // Whether the next call may be recorded though this one cannot.
  bool was_unusual() const { return inputs_overlap_ || !recording_->is_current(); }

  // Null if the call cannot be replayed.
  std::shared_ptr<Recording> finish(c10::ArrayRef<at::Tensor> outputs);

 private:
  struct Buffer {
    const char* start;
    int64_t bytes;
    int32_t base;
    int64_t first_step = -1;
    int64_t last_step = -1;
    int64_t offset = 0;  // from its base
  };

  void saw_step(const ops::Step& step) override;
  void saw_result(const at::Tensor& result) override;
  void saw_kept_copy(const at::Tensor& weight, const at::Tensor& copy) override;
  void saw_other_work() override { failed_ = true; }

  // Returns whether it took the place of buffers at those addresses.
  bool add(const at::Tensor& tensor, int32_t base);
  int32_t find(const void* address) const;
  void lay_out_workspace();

  std::shared_ptr<Recording> recording_ = std::make_shared<Recording>();
  int32_t inputs_;
  std::vector<Buffer> buffers_;
  std::map<const char*, int32_t> by_start_;  // the latest buffer at each address
  std::vector<int32_t> buffer_of_;           // each pointer of each step, or -1 for null
  at::CallbackHandle callback_;
  bool inputs_overlap_ = false;
  bool failed_ = false;
};

}  // namespace intel_ext::replay
