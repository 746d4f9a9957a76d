#pragma once

#include "aten/generator.h"
#include "aten/signature.h"

namespace torus::aten {

/// A Python number, or the one in a 0-d tensor on the CPU.
c10::Scalar number_in(const c10::IValue& argument);
c10::Scalar number_in(const at::Tensor& tensor);

/// Where `number` lies among zero, one and the limits of all dtypes, in 32 bits. The CPU's kernels
/// treat all of one range alike, so with this in a signature, what they said of its first call
/// holds for the others.
uint64_t range_of(const c10::Scalar& number);

/// Whether one of the call's numbers is beyond its `dtype`, or else that of its first tensor. Each
/// kernel of the CPU's has its own rule for that.
bool has_unfit_number(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments);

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
