#pragma once

#include <set>

#include "engine/plan.h"

namespace torus::engine {

/// A write that happens only if some checks in the same program pass.
struct Guard {
  const Plan::Write* write = nullptr;
  /// The steps that have those checks. The write's own step may be the last.
  std::set<size_t> checks;
};

/// For each step of `plan`, the guards of its writes.
std::vector<std::vector<Guard>> guards_of(const Plan& plan);

}  // namespace torus::engine
