#pragma once

namespace torus::aten {

/// Gives the dispatcher a kernel for each lowering, for the in-place and `out=` forms that follow
/// from it, and for each `_foreach_` op. Not done at load time, when the lowerings may not be in.
void register_kernels();

}  // namespace torus::aten
