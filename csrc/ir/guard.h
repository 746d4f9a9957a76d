#pragma once

#include "ir/fragment.h"

namespace torus::ir {

/// For a fragment whose first result is `parameter` with a part replaced: one that takes a last
/// boolean scalar, and replaces nothing unless that is true and its own checks pass. Choosing
/// between the two tensors afterwards would cost a copy of the whole. Null for other fragments.
FragmentRef guard_partial_write(const Fragment& fragment, size_t parameter);

/// Gives its parameter back, in the shape `to`.
FragmentRef copy_fragment(const Type& from, const Dims& to);

}  // namespace torus::ir
