#pragma once

// A backward pass runs on autograd's thread, for the thread that ran the forward pass.

#include "engine/strand.h"

namespace torus::aten {

/// For `Strand::find_employer`. The first call in a backward pass also arranges for that to end by
/// raising whatever has failed in it or before it, so that no update follows.
const engine::StrandRef* employer_of_backward();

/// Whether this thread is adding to a leaf's `.grad`.
bool is_accumulating_gradient();

}  // namespace torus::aten
