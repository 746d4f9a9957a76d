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

class Audit;

struct CompilerSettings {
  pjrt::Options xla_flags;
  std::filesystem::path cache_directory;
  int64_t cache_bytes = 0;
  /// What decides an executable besides its program, its flags and the kind of device.
  std::string plugin_identity;
  /// If set, each program's StableHLO is also written here.
  std::filesystem::path dump_directory;
  /// Programs are then neither compiled nor run: see `DryRun`.
  bool dry_run = false;
  bool cache_is_private = false;
  /// If set, each program's first run is given to it.
  std::shared_ptr<Audit> audit;
};

struct Program {
  Plan plan;
  /// Those of its first run. They and the name go to the compiler, and not into the cache's key.
  std::vector<Site> sites;
  std::string name;
  /// Yields the compiler's error if there was one.
  std::shared_future<pjrt::Executable> executable;
  /// Whether it has run to its end once.
  std::unique_ptr<std::atomic<bool>> has_run = std::make_unique<std::atomic<bool>>();
  /// What its latest run took.
  std::unique_ptr<std::atomic<float>> seconds = std::make_unique<std::atomic<float>>();
};

using ProgramRef = std::shared_ptr<const Program>;

/// What a program's key on disk says of its compiler. It needs no client, so that a machine
/// without the device can fill a cache.
struct CacheKeys {
  /// `options` are those that all programs share.
  CacheKeys(const std::string& plugin_identity, const std::string& platform,
            const std::string& device_kind, const std::string& options);
  /// `text` has no names or lines.
  std::string of(const std::string& own_options, const std::string& text) const;

  std::string prefix;
};

/// Finds the executable for a plan: in memory, on disk, or by compiling it in the background.
class Compiler {
 public:
  static constexpr size_t kMaxPrograms = 2048;
  static constexpr unsigned kMaxThreads = 16;

  Compiler(const pjrt::Client& client, CompilerSettings settings, Stats& stats);
  Compiler(const Compiler&) = delete;
  Compiler& operator=(const Compiler&) = delete;
  ~Compiler();

  struct Found {
    ProgramRef program;
    /// Whether it was not in memory.
    bool is_new = false;
  };

  /// Never waits for a compile.
  Found find(Plan plan, const std::vector<Site>& sites);
  /// Throws the compiler's error if it refuses these options. See `Region`.
  void check_options(const std::string& options) const;

  /// Waits for the compiler, and keeps nothing.
  pjrt::Executable compile_now(const Plan& plan) const;

  ir::Dialect dialect() const { return dialect_; }
  bool is_dry_run() const { return dry_run_; }
  Audit* audit() const { return audit_.get(); }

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
  void make_room_for(const Plan& plan);
  ProgramRef evict_oldest();
  pjrt::Executable build(const Program& program);
  std::optional<pjrt::Executable> load(const std::string& key);

  const pjrt::Client& client_;
  Stats& stats_;
  const ir::Dialect dialect_;
  const std::string options_;
  const CacheKeys keys_;
  const bool dry_run_;
  const std::shared_ptr<Audit> audit_;
  const std::filesystem::path dump_directory_;
  DiskCache disk_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<ProgramRef> recent_;  // The most recently used first.
  std::unordered_map<const Plan*, std::list<ProgramRef>::iterator, ByPlan, ByPlan> programs_;
  std::deque<Job> jobs_;
  int64_t unchecked_operations_ = 0;
  int running_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace torus::engine
