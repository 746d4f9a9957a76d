#pragma once

#include <deque>

#include "engine/segment.h"

namespace torus::engine {

/// A segment for each step of `plan`, which together make the same outputs. Each temporary dies
/// with the last that reads it, and a write is made in place wherever nothing else needs the old.
std::deque<Segment> split_into_steps(const Plan& plan, const Bindings& whole);

}  // namespace torus::engine
