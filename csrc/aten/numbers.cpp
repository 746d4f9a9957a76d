#include "aten/numbers.h"

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "aten/dtypes.h"
#include "aten/fallback.h"
#include "aten/overlap.h"
#include "aten/storage.h"

namespace torus::aten {
namespace {

uint64_t range_of_real(double number) {
  // After the largest of an integer type comes the size of its lowest.
  constexpr std::array<double, 20> kLimits{0,
                                           1,
                                           127,
                                           128,
                                           255,
                                           256,
                                           448,
                                           32767,
                                           32768,
                                           57344,
                                           65504,
                                           65535,
                                           0x1p31 - 1,
                                           0x1p31,
                                           0x1p32 - 1,
                                           0x1p63,
                                           0x1p64,
                                           0x1.fep127,
                                           std::numeric_limits<float>::max(),
                                           std::numeric_limits<double>::max()};
  if (std::isnan(number)) return 0;
  const double size = std::abs(number);
  uint64_t place = 1;
  for (const double limit : kLimits) {
    if (size < limit) break;
    place += size > limit ? 2 : 1;
  }
  return place << 1 | (number < 0 ? 1 : 0);
}

bool is_scalar(const c10::Type& type) {
  const auto* optional = type.castRaw<c10::OptionalType>();
  return (optional != nullptr ? optional->getElementType()->kind() : type.kind()) ==
         c10::TypeKind::NumberType;
}

at::Tensor no_elements(const at::Tensor& tensor) { return at::empty({0}, tensor.scalar_type()); }

/// The CPU has a kernel for it. The device gets it as other ops, which check less.
void checked_addr(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const bool on_floats = arguments[0].toTensor().is_floating_point();
  const auto is_usual = [&](const c10::IValue& factor) {
    return factor.isInt() || (factor.isDouble() && on_floats);
  };
  if (!is_usual(arguments[3]) || !is_usual(arguments[4]) ||
      has_unfit_number(op.schema(), arguments)) {
    rehearse(op, arguments, zeros_of_same_shape);
  }
  check_out_overlap(op, arguments);
  const auto is_mask = [](const c10::IValue& x) { return x.toTensor().scalar_type() == at::kBool; };
  if (std::ranges::all_of(arguments.slice(0, 3), is_mask)) {
    for (const size_t factor : {3, 4}) {
      torch::jit::peek(*stack, factor, arguments.size()) = arguments[factor].toScalar().toBool();
    }
  }
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
}

}  // namespace

c10::Scalar number_in(const c10::IValue& argument) {
  return argument.isTensor() ? number_in(argument.toTensor()) : argument.toScalar();
}

c10::Scalar number_in(const at::Tensor& tensor) {
  // Python's numbers arrive as tensors of these two types, and `item` costs a dispatch.
  if (tensor.scalar_type() == at::kDouble)
    return *static_cast<const double*>(tensor.const_data_ptr());
  if (tensor.scalar_type() == at::kLong)
    return *static_cast<const int64_t*>(tensor.const_data_ptr());
  return tensor.item();
}

uint64_t range_of(const c10::Scalar& number) {
  if (!number.isComplex()) return range_of_real(number.toDouble());
  const c10::complex<double> parts = number.toComplexDouble();
  return range_of_real(parts.imag()) << 16 | range_of_real(parts.real());
}

bool has_unfit_number(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::ScalarType> dtype;
  std::vector<c10::Scalar> numbers;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& argument = arguments[i];
    const c10::Argument& declared = schema.arguments()[i];
    if (argument.isNone()) continue;
    if (argument.isTensor()) {
      const at::Tensor& tensor = argument.toTensor();
      if (tensor.defined() && on_device(tensor)) {
        dtype = dtype.value_or(tensor.scalar_type());
      } else if (tensor.defined() && tensor.dim() == 0) {
        numbers.push_back(number_in(tensor));
      }
    } else if (declared.name() == "dtype") {
      dtype = argument.toScalarType();
    } else if (argument.isDouble() || is_scalar(*declared.type())) {
      numbers.push_back(argument.toScalar());
    }
  }
  return !std::ranges::all_of(numbers, [&](const c10::Scalar& number) {
    return fits(number, dtype.value_or(c10::get_default_dtype_as_scalartype()));
  });
}

void check_numbers(const Binding& binding, c10::ArrayRef<c10::IValue> arguments) {
  if (binding.lowering.cpu_checks_numbers) rehearse(binding.overload, arguments, no_elements);
}

engine::Scalar Numbers::operator[](const ops::ScalarSlot& slot) const {
  const int32_t index = slot.source.index;
  const auto transform = slot.source.transform;
  if (slot.source.literal) return engine::Scalar::of(slot.dtype, *slot.source.literal);
  if (is_random(slot.source)) return random_scalar(random, index, slot.dtype);
  const c10::Scalar number = index >= 0 ? number_in(arguments[index])
                                        : tensors[ops::tensor_of_offset(index)]->storage_offset();
  return to_device_scalar(transform != nullptr ? transform(number.toDouble()) : number, slot.dtype);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  for (const char* name : {"addr", "addr.out"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&checked_addr>());
  }
}

}  // namespace torus::aten
