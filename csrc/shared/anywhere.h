// Marks code that is compiled for GPUs and for the CPU.
#pragma once

#if defined(__CUDACC__)
#define INTEL_EXT_ANYWHERE __host__ __device__ inline
#else
#define INTEL_EXT_ANYWHERE inline
#endif
