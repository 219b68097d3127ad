#include "runtime/cores.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <string>

namespace intel_ext {
namespace {

constexpr double kUnlimited = CPU_SETSIZE;

// Version 2 has both numbers in one file. For no limit it says "max", and version 1 says -1.
double quota_in(const std::string& folder, bool is_version_2) {
  double quota = 0, period = 0;
  if (is_version_2) {
    std::ifstream(folder + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : kUnlimited;
}

// In CPU seconds a second, of our cgroup and each one above it.
double quota() {
  double least = kUnlimited;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos)
      continue;
    for (path += '/'; path.find('/') != std::string::npos;) {
      path.resize(path.rfind('/'));
      least =
          std::min(least, quota_in("/sys/fs/cgroup/" + controllers + path, controllers.empty()));
    }
  }
  return least;
}

}  // namespace

void CoreCensus::add_this_thread() {
  cpu_set_t own = {};
  const bool is_known = sched_getaffinity(0, sizeof own, &own) == 0;
  const std::lock_guard lock(mutex_);
  is_complete_ &= is_known;
  CPU_OR(&cores_, &cores_, &own);
}

int CoreCensus::count() const {
  static const int allowed = std::ceil(quota());
  return std::min(allowed, is_complete_ ? CPU_COUNT(&cores_) : allowed);
}

}  // namespace intel_ext
