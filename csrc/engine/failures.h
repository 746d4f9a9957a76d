#pragma once

// Errors that come up after their op was recorded, and who has been told of them.

#include <mutex>
#include <vector>

#include "base/error.h"
#include "engine/strand.h"

namespace torus::engine {

/// All that went wrong for a strand since it was last told of an error. The CPU would have stopped
/// at the first, so one exception stands for them all.
struct Episode {
  StrandRef owner;
  Error first;
  /// Whether any thread has had an exception for it.
  std::atomic<bool> is_reported = false;
  /// Whether it is dealt with, so that what its ops failed to write can be used again.
  std::atomic<bool> is_closed = false;

  bool is_over() const { return is_closed || (is_reported && owner->has_ended()); }
};

struct Failure {
  Error error;
  std::shared_ptr<Episode> episode;

  /// One that nobody is told of unless they read what it lost.
  static std::shared_ptr<const Failure> dealt_with(const StrandRef& owner, const Error& error);
  /// `error`, which also mentions the one that began the episode if nobody has seen that.
  Error told() const;
};

using FailureRef = std::shared_ptr<const Failure>;

/// One device's episodes. Thread-safe.
class Failures {
 public:
  FailureRef add(const StrandRef& owner, Error error);
  /// False until something fails, and cheap.
  bool any_ever() const { return any_ever_.load(std::memory_order_acquire); }
  /// The first failure of the episode that `owner` is in, or null.
  FailureRef standing(const StrandRef& owner);
  /// The first failure of each episode that nobody has had an exception for.
  std::vector<FailureRef> unreported();

 private:
  FailureRef find(const StrandRef& owner);

  std::mutex mutex_;
  std::vector<FailureRef> firsts_;
  std::atomic<bool> any_ever_ = false;
};

}  // namespace torus::engine
