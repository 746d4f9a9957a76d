#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>

#include "engine/compiler.h"
#include "engine/taint.h"
#include "engine/timeline.h"

namespace torus::engine {

/// A place in a device's order of work. Everything submitted up to it has a ticket no higher.
using Ticket = uint64_t;

/// When the device reached a marker. It can be read once the marker's ticket is complete.
using Timestamp = std::chrono::steady_clock::time_point;

/// One execution that the plugin has been given, or a marker.
struct Flight {
  struct Source {
    size_t input = 0;
    std::shared_ptr<const Outcome> outcome;
    size_t place = 0;
  };

  Ticket ticket = 0;
  ProgramRef program;
  std::vector<Site> sites;
  std::vector<bool> follows;
  std::vector<ir::FragmentRef> checked;
  StrandRef owner;
  /// The inputs that were not known to be sound when it was launched.
  std::vector<Source> sources;
  std::shared_ptr<Outcome> outcome;
  std::shared_ptr<Timestamp> reached;
  int64_t bytes = 0;
  Timestamp launched;
  /// Null unless a profiler runs.
  std::unique_ptr<Timeline::Span> span;

  /// Two words for each step that has checks, copied here by the plugin.
  std::vector<int64_t> statuses;
  int events_pending = 0;
  std::optional<Error> device_error;
};

/// `cause`, told of the ops of `plan` and the lines that called them.
Error blame(const Error& cause, const Plan& plan, const std::vector<Site>& sites);

/// Follows work from its launch to its end, and works out what each failure spoils. Thread-safe.
class Flights {
 public:
  static constexpr size_t kMaxFlights = 16;
  /// Outputs are allocated at launch, so running far ahead of the device costs memory.
  static constexpr int64_t kMaxBytes = int64_t{256} << 20;
  /// Nothing can overtake what the plugin has been given.
  static constexpr float kMaxSeconds = 0.1F;

  /// Follows `flight` until all of `events` are ready.
  void add(std::unique_ptr<Flight> flight, std::vector<pjrt::Event> events);
  /// Says that nothing more will be added for `ticket`.
  void close(Ticket ticket);
  Failures& failures() { return failures_; }

  void wait_for_room();
  /// Returns whether all that was added ended within `patience`.
  bool drain(std::chrono::milliseconds patience = std::chrono::years{1});

  bool is_complete(Ticket ticket);
  /// Interruptible, and raises no error.
  void wait(Ticket ticket);
  /// Interruptible.
  void wait_until_launched(Ticket ticket);
  /// Waits only until the work up to `ticket` is launched, and it is known which of its values a
  /// failed check has spoiled. Interruptible.
  void wait_for_checks(Ticket ticket);
  /// The same for an engine's thread, and for all that has been launched.
  void block_for_checks();

 private:
  /// For a caller's thread. `done` is called with the mutex.
  template <class Predicate>
  void wait_until(const Predicate& done);
  bool has_room() const;
  bool complete(Ticket ticket) const;
  bool checked(Ticket ticket) const;
  void retire_finished();
  void settle(const Flight& flight);
  std::vector<Taint> taints_of(const Flight& flight);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::unique_ptr<Flight>> flights_;
  /// Freed by the launcher's thread, since a plugin's callback must not free an executable.
  std::vector<std::unique_ptr<Flight>> retired_;
  int64_t bytes_ = 0;
  Ticket closed_ = 0;
  /// Whether work in flight may have been launched with inputs that have since proved spoiled.
  bool is_troubled_ = false;
  Timestamp last_ended_;
  Failures failures_;
};

}  // namespace torus::engine
