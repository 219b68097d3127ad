#include "runtime/cores.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <string>

namespace intel_ext {
namespace {

using namespace std::string_literals;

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

}  // namespace

// A container may see only the end of its path, mounted as the top.
std::optional<double> cpu_quota(const std::string& root) {
  double least = kUnlimited;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos)
      continue;
    for (path += '/'; path.find('/') != std::string::npos;) {
      path.resize(path.rfind('/'));
      // Version 1's folder has its controllers in either order, or is linked as each of them.
      for (const std::string& mount : {controllers, "cpu"s, "cpu,cpuacct"s, "cpuacct,cpu"s}) {
        const std::string folder = root + "/sys/fs/cgroup/" + mount + path;
        least = std::min(least, quota_in(folder, controllers.empty()));
      }
    }
  }
  return least < kUnlimited ? std::optional(least) : std::nullopt;
}

void CoreCensus::add_this_thread() {
  cpu_set_t own = {};
  const bool is_known = sched_getaffinity(0, sizeof own, &own) == 0;
  const std::lock_guard lock(mutex_);
  is_complete_ &= is_known;
  CPU_OR(&cores_, &cores_, &own);
}

int CoreCensus::count() const {
  static const int allowed = std::ceil(cpu_quota("").value_or(kUnlimited));
  return std::min(allowed, is_complete_ ? CPU_COUNT(&cores_) : allowed);
}

}  // namespace intel_ext
