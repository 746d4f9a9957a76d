#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "engine/op.h"
#include "engine/plan.h"
#include "engine/strand.h"

namespace torus::engine {

/// The data that one run of a plan takes and makes.
struct Bindings {
  std::vector<ValueRef> inputs;
  std::vector<Scalar> scalars;
  std::vector<ValueRef> outputs;
  /// One for each step.
  std::vector<Site> sites;
  /// One for each step: see `Op::follows`.
  std::vector<bool> follows;
  /// The steps that have checks. A cached plan's own may word them for other sizes.
  std::vector<ir::FragmentRef> checked;
  /// The exchanges that make an input, or still read one that is donated.
  std::vector<SignalRef> awaited;
  /// That of the last collective among the steps, if any.
  std::shared_ptr<const Joint> joint;
  StrandRef owner;

  bool any_follows() const { return std::ranges::count(follows, true) > 0; }
};

struct Segment {
  Plan plan;
  Bindings bindings;
};

/// Turns `ops` into a program, and empties them. Only values that are still wanted become outputs,
/// ops that feed no output or check are dropped, and an input that was updated in place is donated
/// if nothing else wants it. The plan has no steps if nothing was left.
Segment seal(std::span<Op> ops);

}  // namespace torus::engine
