// State that the whole process shares, behind its `mutex`.
#pragma once

#include <pthread.h>

namespace intel_ext::ops {

// Never destroyed, since tensors may be freed after static destructors have run. A fork waits for
// the mutex, or the child could inherit it locked.
template <class State>
State& singleton() {
  static State* instance = [] {
    const auto unlock = [] { singleton<State>().mutex.unlock(); };
    pthread_atfork([] { singleton<State>().mutex.lock(); }, unlock, unlock);
    return new State;
  }();
  return *instance;
}

}  // namespace intel_ext::ops
