#pragma once

// What an array takes in a TPU's memory, which pads the two minor axes to tiles of 8 x 128.

#include "base/type.h"

namespace torus {

/// With its axes in order.
int64_t row_major_tiled_bytes(const Type& type);
/// With its axes in the order that wastes least, which the runtime is taken to choose.
int64_t tiled_bytes(const Type& type);

}  // namespace torus
