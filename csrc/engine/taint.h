#pragma once

// How a failure reaches the values that depend on it.

#include <functional>
#include <optional>

#include "engine/failures.h"
#include "engine/plan.h"
#include "engine/value.h"

namespace torus::engine {

/// What a failure did to one value.
struct Taint {
  /// Null if the value is sound.
  FailureRef failure;
  /// Whether it has no contents. Otherwise it has those that it would have had if the failed op
  /// had raised at once: a write that depends on a failure leaves what was there.
  bool is_lost = false;
  /// Stands for the buffer, if what was there was a fill.
  std::optional<Scalar> fill;

  /// Whether an op of `strand` that takes the value fails too.
  bool stops(const StrandRef& strand) const {
    return failure &&
           (is_lost || (failure->episode->owner == strand && !failure->episode->is_closed));
  }
  bool raises_for(const StrandRef& reader) const {
    return stops(reader) || (failure && !failure->episode->is_reported);
  }
};

/// How the launch that made some values ended. Any thread may look.
class Outcome {
 public:
  /// Of a launch that made one value.
  static std::shared_ptr<const Outcome> of(Taint taint);

  /// Once. `taints` has one for each output, or is empty if all are sound.
  void settle(std::vector<Taint> taints);
  bool is_known_sound() const { return is_settled() && taints_.empty(); }
  /// Sound until the launch has ended.
  Taint taint(size_t output) const {
    return is_settled() && !taints_.empty() ? taints_[output] : Taint();
  }

 private:
  bool is_settled() const { return is_settled_.load(std::memory_order_acquire); }

  std::vector<Taint> taints_;
  std::atomic<bool> is_settled_ = false;
};

/// As far as is known by now. The program that makes `value` must have been launched.
inline Taint taint_of(const Value& value) {
  return value.outcome ? value.outcome->taint(value.place_in_outcome) : Taint();
}

/// What is known of a program that has run.
struct Evidence {
  StrandRef owner;
  std::vector<Taint> inputs;
  /// As in `Bindings`.
  const std::vector<bool>& follows;
  /// See `Failures::standing`.
  FailureRef standing;
  /// Records and returns the failure of a step's own checks, if any.
  std::function<FailureRef(size_t step)> check;
};

/// One for each of the plan's outputs.
std::vector<Taint> spread_failures(const Plan& plan, Evidence evidence);

}  // namespace torus::engine
