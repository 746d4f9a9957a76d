#pragma once

#include <mutex>
#include <vector>

#include "engine/shadow.h"

namespace torus::engine {

/// The stay in memory that a buffer would have had. Times count the events of a `DryRun`.
struct Life {
  int64_t bytes = 0;
  /// The line that made it.
  Site site;
  int64_t first_event = 0;
  const std::atomic<int64_t>& events;
  /// The first event that it is gone for, or -1.
  std::atomic<int64_t> end_event = -1;
  /// Up to date once it has ended, or has been taken.
  std::atomic<Role> role = Role::kActivation;
  std::weak_ptr<Value> value;

  void end(Role last_role) {
    role = last_role;
    end_event = events.load();
  }
};

/// Takes the place of a device that would run programs, and lists them instead. Values count
/// towards the ledger as if they had buffers. Thread-safe.
class DryRun {
 public:
  struct Event {
    /// Null for an upload.
    ProgramRef program;
    std::vector<Site> sites;
    /// What all buffers took just before, the program's inputs included.
    int64_t bytes_in_use = 0;
  };
  struct Record {
    std::vector<Event> events;
    std::vector<std::shared_ptr<Life>> lives;
  };

  DryRun(const pjrt::Client& client, PJRT_Device* device, const Compiler& compiler, Ledger& ledger)
      : ledger_(ledger), reader_(client, device, compiler) {}

  /// From now on, buffers take what they would on a TPU.
  void pad_to_tiles() { is_tiled_ = true; }
  bool is_tiled() const { return is_tiled_; }

  void launch(ProgramRef program, const Bindings& bindings);
  void upload(const ValueRef& value, const void* data, Site site);
  /// See `ShadowReader`.
  void read(const Value& value, std::span<std::byte> destination);

  int64_t event_count() const { return event_count_; }
  /// What has happened since the last call.
  Record take();

 private:
  void begin_life(const ValueRef& value, Site site);

  Ledger& ledger_;
  std::atomic<int64_t> event_count_ = 0;
  std::atomic<bool> is_tiled_ = false;

  std::mutex mutex_;
  Record record_;
  ShadowReader reader_;
};

}  // namespace torus::engine
