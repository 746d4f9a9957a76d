#include "engine/taint.h"

namespace torus::engine {

std::shared_ptr<const Outcome> Outcome::of(Taint taint) {
  auto outcome = std::make_shared<Outcome>();
  outcome->settle({std::move(taint)});
  return outcome;
}

void Outcome::settle(std::vector<Taint> taints) {
  taints_ = std::move(taints);
  is_settled_.store(true, std::memory_order_release);
}

// Whichever writes this takes for undone, `guards_of` has made the program leave undone.
std::vector<Taint> spread_failures(const Plan& plan, Evidence evidence) {
  std::vector<Taint> results;
  const auto at = [&](int32_t slot) { return slot >= 0 ? results[slot] : evidence.inputs[~slot]; };
  auto operand = plan.operands.begin();
  auto write = plan.writes.begin();
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    FailureRef stopped_by;
    FailureRef passed_on;
    for (size_t j = 0; j < plan.steps[i]->parameters.size(); ++j) {
      const Taint taint = at(*operand++);
      if (taint.stops(evidence.owner)) {
        if (!stopped_by) stopped_by = taint.failure;
      } else if (taint.failure && !taint.failure->episode->is_over()) {
        passed_on = taint.failure;
      }
    }
    if (!stopped_by && evidence.follows[i]) stopped_by = evidence.standing;
    if (!stopped_by) {
      stopped_by = evidence.check(i);
      if (!evidence.standing) evidence.standing = stopped_by;
    }

    for (size_t j = 0; j < plan.steps[i]->results.size(); ++j) {
      const bool is_write = write != plan.writes.end() && write->result == std::ssize(results);
      const bool has_old = is_write && !at(write++->old).is_lost;
      results.push_back({stopped_by ? stopped_by : passed_on, stopped_by && !has_old});
    }
  }

  std::vector<Taint> outputs;
  outputs.reserve(plan.outputs.size());
  for (const int32_t slot : plan.outputs) outputs.push_back(results[slot]);
  return outputs;
}

}  // namespace torus::engine
