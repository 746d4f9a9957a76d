#include "aten/overlap.h"

#include <ATen/MemoryOverlap.h>

namespace torus::aten {

void check_operand_overlap(const ops::Lowering& lowering, const at::Tensor& destination,
                           const at::Tensor& operand) {
  if (lowering.forbids_overlap) at::assert_no_overlap(destination, operand);
  if (lowering.pointwise != ops::Pointwise::kNo)
    at::assert_no_partial_overlap(destination, operand);
}

void check_overlap(const Binding& binding, c10::ArrayRef<const at::Tensor*> tensors) {
  const at::Tensor& destination = *tensors[0];
  if (!binding.lowering.allows_overlap) at::assert_no_internal_overlap(destination);
  for (const at::Tensor* other : tensors.slice(1)) {
    check_operand_overlap(binding.lowering, destination, *other);
  }
}

}  // namespace torus::aten
