#include "ops/host.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/stable/c/shim.h>

#include <sys/sysinfo.h>

#include <atomic>
#include <exception>

#include "ops/steps.h"

namespace intel_ext::ops {
namespace {

#if defined(_OPENMP) && !defined(__clang__)
void run_workers(int workers, void (*work)(void*, int), void* context) {
  at::parallel_for(0, workers, 1, [&](int64_t begin, int64_t end) {
    for (int64_t worker = begin; worker < end; ++worker) work(context, worker);
  });
}
#else
// at::parallel_for is a region in a header. It runs serially without -fopenmp, and with it Clang
// starts a second pool beside torch's. This is libtorch's own copy, at about 0.2 us more a region.
void run_workers(int workers, void (*work)(void*, int), void* context) {
  std::atomic_flag failed;
  std::exception_ptr error;  // torch would reduce it to a status
  auto share = [&](int64_t begin, int64_t end) {
    try {
      for (int64_t worker = begin; worker < end; ++worker) work(context, worker);
    } catch (...) {
      if (!failed.test_and_set()) error = std::current_exception();
    }
  };
  const auto call = [](int64_t begin, int64_t end, void* erased) {
    (*static_cast<decltype(share)*>(erased))(begin, end);
  };
  TORCH_CHECK(torch_parallel_for(0, workers, 1, call, &share) == AOTI_TORCH_SUCCESS,
              "intel_ext: torch could not run its threads");
  if (error) std::rethrow_exception(error);
}
#endif

}  // namespace

cpu::Threads threads() {
  return {at::in_parallel_region() ? 1 : at::get_num_threads(), run_workers};
}

bool is_within_storage(const at::Tensor& t) {
  return t.numel() == 0 ||
         at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.element_size(),
                                          t.storage_offset()) <= t.storage().nbytes();
}

const cpu::Kernels& unrecorded_kernels() {
  if (witness()) witness()->saw_other_work();
  return kernels();
}

bool is_ordinary(const at::Tensor& t) {
  return t.defined() && !at::isTensorSubclassLike(t) && t.layout() == at::kStrided &&
         !t.is_nested() && has_kernels(t.scalar_type()) && !t.is_neg() && !t._is_zerotensor() &&
         t.numel() > 0 && is_within_storage(t) && !t._fw_grad(0).defined() &&
         !c10::impl::tls_is_dispatch_key_included(
             c10::DispatchKey::FuncTorchDynamicLayerFrontMode) &&
         !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode);
}

void check_size(const char* op, at::IntArrayRef sizes, at::ScalarType dtype) {
  static const double memory = [] {
    struct sysinfo facts = {};
    sysinfo(&facts);
    return (double(facts.totalram) + facts.totalswap) * facts.mem_unit;
  }();
  double bytes = c10::elementSize(dtype);
  for (const int64_t size : sizes) bytes *= size;
  TORCH_CHECK_WITH(OutOfMemoryError, bytes <= memory, op, ": a result of shape ", sizes,
                   " would take ", bytes / 1e9, " GB, which is more memory than this machine has");
}

bool has_kernels(const char* op, const Layer& layer) {
  bool covered = has_kernels(layer.compute_dtype()) && has_kernels(layer.result_dtype());
  layer.for_each_tensor([&](const char* name, const at::Tensor& t) {
    covered = covered && has_kernels(t.scalar_type()) && t.numel() > 0;
    TORCH_CHECK(is_within_storage(t), op, ": '", name, "' needs more bytes than its storage has");
  });
  return covered;
}

}  // namespace intel_ext::ops
