#pragma once

#include "aten/generator.h"
#include "aten/signature.h"

namespace torus::aten {

/// Raises where the CPU's kernel would refuse one of the call's numbers. Runs on every call.
void check_numbers(const Binding& binding, c10::ArrayRef<c10::IValue> arguments);

/// The numbers that a call passes to its program.
struct Numbers {
  c10::ArrayRef<c10::IValue> arguments;
  c10::ArrayRef<const at::Tensor*> tensors;
  Draw random;

  engine::Scalar operator[](const ops::ScalarSlot& slot) const;
};

}  // namespace torus::aten
