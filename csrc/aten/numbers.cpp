#include "aten/numbers.h"

#include <ATen/ops/empty.h>

#include "aten/dtypes.h"
#include "aten/fallback.h"

namespace torus::aten {
namespace {

c10::Scalar number_in(const c10::IValue& argument) {
  if (!argument.isTensor()) return argument.toScalar();
  // Python's numbers arrive as tensors of these two types, and `item` costs a dispatch.
  const at::Tensor& tensor = argument.toTensor();
  if (tensor.scalar_type() == at::kDouble)
    return *static_cast<const double*>(tensor.const_data_ptr());
  if (tensor.scalar_type() == at::kLong)
    return *static_cast<const int64_t*>(tensor.const_data_ptr());
  return tensor.item();
}

at::Tensor no_elements(const at::Tensor& tensor) { return at::empty({0}, tensor.scalar_type()); }

}  // namespace

void check_numbers(const Binding& binding, c10::ArrayRef<c10::IValue> arguments) {
  if (binding.lowering.cpu_checks_numbers) rehearse(binding.overload, arguments, no_elements);
}

engine::Scalar Numbers::operator[](const ops::ScalarSlot& slot) const {
  const auto& [index, checked, transform, literal] = slot.source;
  if (literal) return engine::Scalar::of(slot.dtype, *literal);
  if (is_random(slot.source)) return random_scalar(random, index, slot.dtype);
  const c10::Scalar number = index >= 0 ? number_in(arguments[index])
                                        : tensors[ops::tensor_of_offset(index)]->storage_offset();
  return to_device_scalar(transform != nullptr ? transform(number.toDouble()) : number, slot.dtype,
                          checked);
}

}  // namespace torus::aten
