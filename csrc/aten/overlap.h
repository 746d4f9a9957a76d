#pragma once

#include "aten/signature.h"

namespace torus::aten {

/// Raises where the CPU's kernel would, because the op writes to memory that it also reads.
void check_operand_overlap(const ops::Lowering& lowering, const at::Tensor& destination,
                           const at::Tensor& operand);

/// The same for a call in place, whose first tensor is the destination.
void check_overlap(const Binding& binding, c10::ArrayRef<const at::Tensor*> tensors);

}  // namespace torus::aten
