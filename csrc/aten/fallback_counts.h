#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <string>

namespace torus::aten {

/// How often each op has run on the CPU.
class FallbackCounts {
 public:
  static FallbackCounts& global() {
    static auto& counts = *new FallbackCounts();
    return counts;
  }

  /// Returns whether it is the op's first time in this process.
  bool add(const std::string& op) {
    const std::lock_guard lock(mutex_);
    ++counts_[op];
    return seen_.insert(op).second;
  }

  std::map<std::string, int64_t> snapshot() {
    const std::lock_guard lock(mutex_);
    return counts_;
  }

  void reset() {
    const std::lock_guard lock(mutex_);
    counts_.clear();
  }

 private:
  std::mutex mutex_;
  std::map<std::string, int64_t> counts_;
  std::set<std::string> seen_;
};

}  // namespace torus::aten
