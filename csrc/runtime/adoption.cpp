#include "runtime/adoption.h"

#include <ATen/TensorSubclassLikeUtils.h>

#include <mutex>

#include "runtime/singleton.h"

namespace intel_ext {
namespace {

struct Adoptions {
  std::mutex mutex;
};

}  // namespace

void adopt_weight(const at::Tensor& weight) {
  if (!weight.is_cpu() || !weight.has_storage() || at::isTensorSubclassLike(weight)) return;
  const std::lock_guard lock(singleton<Adoptions>().mutex);
  c10::DataPtr& pointer = weight.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  // The cache stands in for this deleter, and so learns when the storage goes.
  if (void* data = pointer.get(); data && !pointer.get_context())
    pointer = {data, data, [](void*) {}, at::kCPU};
}

}  // namespace intel_ext
