#pragma once

// What a program would move and hold in a TPU's memory, worked out from its graphs by a model of
// fusion. It serves plans that have no compiler to ask.

#include "engine/plan.h"

namespace torus::engine {

struct Estimate {
  /// For each step, the bytes that it reads from memory and writes there.
  std::vector<int64_t> traffic;
  /// The most that it holds at once besides its inputs and outputs.
  int64_t temporary_bytes = 0;
};

/// Its fragments must have kept their graphs. Sizes are padded to tiles if `is_tiled`.
Estimate estimate(const Plan& plan, bool is_tiled);

}  // namespace torus::engine
