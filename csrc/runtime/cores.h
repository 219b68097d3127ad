// How many threads can run at once.
#pragma once

#include <sched.h>

#include <mutex>
#include <optional>
#include <string>

namespace intel_ext {

// In CPU seconds a second: the least of our cgroup's and of those above it, in version 1 or 2.
__attribute__((visibility("default"))) std::optional<double> cpu_quota(const std::string& root);

// Threads may each be pinned, so each is asked for its own cores.
class CoreCensus {
 public:
  void add_this_thread();
  // The least of those cores and the cgroups' quotas.
  int count() const;

 private:
  std::mutex mutex_;
  cpu_set_t cores_ = {};
  bool is_complete_ = true;
};

}  // namespace intel_ext
