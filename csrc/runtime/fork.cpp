#include "runtime/fork.h"

#include <dlfcn.h>
#include <pthread.h>

namespace intel_ext {
namespace {

// OpenMP 5's `omp_pause_resource_all`. It is looked up, since a build with Clang links no OpenMP.
// Other runtimes than GNU's survive a fork by themselves.
int (*const pause_resources)(int) = [] {
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  const bool is_gnu = library && !dlsym(library, "__kmpc_fork_call");
  return reinterpret_cast<int (*)(int)>(is_gnu ? dlsym(library, "omp_pause_resource_all")
                                               : nullptr);
}();

[[maybe_unused]] const int ends_threads = pthread_atfork(end_idle_threads, nullptr, nullptr);

}  // namespace

void end_idle_threads() {
  constexpr int kKeepSettings = 1;  // omp_pause_soft
  if (pause_resources) pause_resources(kKeepSettings);
}

}  // namespace intel_ext
