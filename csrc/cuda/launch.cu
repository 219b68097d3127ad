// Runs each kind of work as one kernel.

#include <algorithm>

#include "cuda/detection_threads.h"
#include "cuda/layer_threads.h"

// An argument that is read where it lies, with no copy on the stack.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 700
#define INTEL_EXT_IN_PLACE __grid_constant__
#else
#define INTEL_EXT_IN_PLACE
#endif

namespace intel_ext::cuda {
namespace {

constexpr int kBlockThreads = 256;
// Many times what any GPU runs at once. Each thread loops over the rest.
constexpr int64_t kMostBlocks = 1 << 20;

struct Warp {
  template <class Body>
  __device__ void each(const Body& body) const {
    body(threadIdx.x % kWarp);
    __syncwarp();
  }

  template <class Term>
  __device__ float sum(const Term& term) const {
    float total = term(threadIdx.x % kWarp);
    for (int distance = kWarp / 2; distance > 0; distance /= 2)
      total += __shfl_xor_sync(0xffffffff, total, distance);
    return total;
  }
};

template <class Kind>
constexpr int kUnitsInBlock = kBlockThreads / (kRunsInWarps<Kind> ? kWarp : 1);

// Without the 1, ptxas spills in order to fit more blocks.
template <class Kind>
__global__ void __launch_bounds__(kBlockThreads, 1)
    kernel(const INTEL_EXT_IN_PLACE Kind work, int64_t count) {
  constexpr int64_t kUnits = kUnitsInBlock<Kind>;
  for (int64_t unit = blockIdx.x * kUnits + threadIdx.x / (kBlockThreads / kUnits); unit < count;
       unit += gridDim.x * kUnits) {
    run(work, unit, Warp());
  }
}

template <class Kind>
void start(cudaStream_t stream, const Kind& work) {
  const int64_t count = count_of(work),
                blocks = (count + kUnitsInBlock<Kind> - 1) / kUnitsInBlock<Kind>;
  if (count > 0) kernel<<<std::min(blocks, kMostBlocks), kBlockThreads, 0, stream>>>(work, count);
}

const char* take_error() {
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace

const char* launch_on(void* stream, const Work& work) {
  std::visit([&](const auto& kind) { start(static_cast<cudaStream_t>(stream), kind); }, work);
  return take_error();
}

// The driver must find code for this GPU, or compile our PTX. All kernels are in one module.
const char* find_kernels() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel<AddNorm>);
  take_error();  // or the next launch, on any GPU, would report it
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace intel_ext::cuda
