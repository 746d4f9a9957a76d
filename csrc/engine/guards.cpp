#include "engine/guards.h"

#include <algorithm>
#include <utility>

namespace torus::engine {

std::vector<std::vector<Guard>> guards_of(const Plan& plan) {
  std::vector<std::vector<Guard>> guards(plan.steps.size());
  if (plan.writes.empty() || plan.checked_steps() == 0) return guards;

  using Checks = std::set<size_t>;
  struct Result {
    Checks stopped_by;
    /// Those of them that leave it with no contents at all.
    Checks lost_by;
  };
  std::vector<Result> results;
  Checks all_so_far;
  auto operand = plan.operands.begin();
  auto write = plan.writes.begin();
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    const ir::Fragment& step = *plan.steps[i];
    const auto is_own = [&](size_t count) {
      return write != plan.writes.end() && std::cmp_less(write->result, results.size() + count);
    };
    Checks checks = is_own(step.results.size()) && write->follows ? all_so_far : Checks();
    for (size_t j = 0; j < step.parameters.size(); ++j, ++operand) {
      if (*operand >= 0) checks.merge(Checks(results[*operand].stopped_by));
    }
    if (!step.checks.empty()) {
      checks.insert(i);
      all_so_far.insert(i);
    }

    for (size_t j = 0; j < step.results.size(); ++j) {
      Checks lost_by = checks;
      if (is_own(1)) {
        std::erase_if(lost_by, [&](size_t check) {
          return write->old < 0 || !results[write->old].lost_by.contains(check);
        });
        // Otherwise there would be nothing left to keep.
        if (lost_by != checks) guards[i].push_back({&*write, checks});
        ++write;
      }
      results.push_back({checks, std::move(lost_by)});
    }
  }
  return guards;
}

}  // namespace torus::engine
