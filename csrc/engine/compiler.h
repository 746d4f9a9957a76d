#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <list>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "engine/disk_cache.h"
#include "engine/plan.h"
#include "engine/stats.h"
#include "pjrt/client.h"

namespace torus::engine {

struct CompilerSettings {
  pjrt::Options xla_flags;
  std::filesystem::path cache_directory;
  int64_t cache_bytes = 0;
  /// What decides an executable besides its program, its flags and the kind of device.
  std::string plugin_identity;
  /// If set, each program's StableHLO is also written here.
  std::filesystem::path dump_directory;
};

struct Program {
  Plan plan;
  /// Yields the compiler's error if there was one.
  std::shared_future<pjrt::Executable> executable;
};

using ProgramRef = std::shared_ptr<const Program>;

/// Finds the executable for a plan: in memory, on disk, or by compiling it in the background.
class Compiler {
 public:
  /// Each loaded executable takes mappings, of which Linux allows a process 65,530.
  static constexpr size_t kMaxPrograms = 2048;
  static constexpr unsigned kMaxThreads = 16;

  Compiler(const pjrt::Client& client, CompilerSettings settings, Stats& stats);
  Compiler(const Compiler&) = delete;
  Compiler& operator=(const Compiler&) = delete;
  ~Compiler();

  /// Never waits for a compile.
  ProgramRef find(Plan plan);

  /// Starts no further compile. Returns whether the running ones ended within `patience`.
  bool stop(std::chrono::milliseconds patience);

 private:
  struct Job {
    ProgramRef program;
    std::promise<pjrt::Executable> promise;
  };
  struct ByPlan {
    size_t operator()(const Plan* plan) const { return plan->hash(); }
    bool operator()(const Plan* a, const Plan* b) const { return *a == *b; }
  };

  void work();
  pjrt::Executable build(const Plan& plan);
  std::optional<pjrt::Executable> load(const std::string& key);

  const pjrt::Client& client_;
  Stats& stats_;
  const std::string options_;
  const std::string key_prefix_;
  const std::filesystem::path dump_directory_;
  DiskCache disk_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<ProgramRef> recent_;  // The most recently used first.
  std::unordered_map<const Plan*, std::list<ProgramRef>::iterator, ByPlan, ByPlan> programs_;
  std::deque<Job> jobs_;
  int running_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace torus::engine
