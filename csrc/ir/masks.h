#pragma once

// Gathers and scatters as comparisons with a range. A TPU takes about as long to move one element
// by its index as to compare thousands.

#include "ir/builder.h"

namespace torus::ir {

/// The axis along which `indices` pick a few of not many elements from each line of `x`, if that is
/// all that they do. A mask then costs a few passes over `x`, which a CPU can bear too.
std::optional<int64_t> axis_for_mask(Value x, const Values& indices);

/// As `gather` and `scatter`, for the `index` along that axis.
Value gather_by_mask(Value x, int64_t axis, Value index);
Value scatter_by_mask(Value x, int64_t axis, Value index, Value updates,
                      const std::function<Value(Value, Value)>& combine);

}  // namespace torus::ir
