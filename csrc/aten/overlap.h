#pragma once

// Raises where the CPU's kernel would, because an op writes to memory that it also reads.

#include "aten/signature.h"

namespace torus::aten {

/// For a call in place, whose first tensor is the destination.
void check_overlap(const Binding& binding, c10::ArrayRef<const at::Tensor*> tensors);

/// For an `out=` form, or any op without a lowering. With `out=self`, an op that has an in-place
/// form is that form.
void check_out_overlap(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                       const ops::Lowering& lowering = {}, bool has_in_place_form = true);

}  // namespace torus::aten
