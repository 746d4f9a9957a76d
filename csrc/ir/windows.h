#pragma once

#include "ir/graph.h"

namespace torus::ir {

/// The same function, with slices and elementwise operations for the sliding windows that a TPU may
/// refuse: those over 64-bit numbers, and dilated ones over several inputs. It comes after padding,
/// since the number of those operations depends on the sizes.
Graph with_plain_windows(const Graph& graph);

}  // namespace torus::ir
