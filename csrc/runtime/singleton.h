// State that the whole process shares, behind its `mutex`.
#pragma once

#include <pthread.h>

#include "runtime/fork.h"

namespace intel_ext {

// Never destroyed, since tensors may be freed after static destructors have run. A fork waits for
// the mutex, or the child could inherit it locked. The child then runs `after_fork`, if there is
// one.
template <class State>
State& singleton() {
  static State* instance = [] {
    const auto before = [] {
      end_idle_threads();  // first, since they may free tensors as they end
      singleton<State>().mutex.lock();
    };
    const auto in_child = [] {
      if constexpr (requires(State state) { state.after_fork(); }) singleton<State>().after_fork();
      singleton<State>().mutex.unlock();
    };
    pthread_atfork(before, [] { singleton<State>().mutex.unlock(); }, in_child);
    return new State;
  }();
  return *instance;
}

}  // namespace intel_ext
