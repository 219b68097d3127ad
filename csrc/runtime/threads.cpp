#include "runtime/threads.h"

#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <exception>

namespace intel_ext {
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

}  // namespace intel_ext
