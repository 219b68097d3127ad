// What kernels need from the process: cache size, scratch memory and the sharing-out of tasks.
//
// Compiled once, for the baseline instruction set, so it may use the standard library. Code in
// kernels/ may not: the linker would keep one copy of each inline function, perhaps the AVX-512
// one.
#pragma once

#include <cstdint>

#include "cpu/kernels.h"

namespace intel_ext::cpu {

inline constexpr int64_t kCacheLine = 64;
inline constexpr int64_t kHugePage = 2 << 20;

// Under AddressSanitizer no memory is pooled or rounded up, which would hide an overrun.
#if defined(INTEL_EXT_SANITIZE)
inline constexpr bool kSanitized = true;
#else
inline constexpr bool kSanitized = false;
#endif

// Has AddressSanitizer report any access to this part of the scratch memory. Only if `kSanitized`.
void poison(const char* begin, const char* end);

// For the host's records, which a model's weights push out of the cache on every call.
template <class Object>
void prefetch_object(const Object* object) {
  for (uint64_t at = 0; at < sizeof(Object); at += kCacheLine)
    __builtin_prefetch(reinterpret_cast<const char*>(object) + at);
}

// Of one core.
int64_t l2_bytes();

// This thread's scratch memory, aligned to a cache line and valid until its next request.
char* scratch(int64_t bytes);

// How many threads are worth waking for `cycles` of work.
int workers_for(const Threads& threads, double cycles);

// One worker's view of the tasks. It takes its own contiguous share in order, which keeps
// neighbouring tasks' data in one core's cache, and then helps with the other shares.
class Tasks {
 public:
  struct Share;
  Tasks(Share* shares, int workers, int worker);
  // The next task's index, or -1 when none is left.
  int64_t next();

 private:
  Share* shares_;
  int workers_;
  int worker_;
  int visited_ = 0;
};

// Calls `work(context, tasks)` on up to `workers` threads, which together see each task once.
void run_tasks(const Threads& threads, int workers, int64_t count,
               void (*work)(const void* context, Tasks& tasks), const void* context);

}  // namespace intel_ext::cpu
