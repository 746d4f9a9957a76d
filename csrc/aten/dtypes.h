#pragma once

#include <c10/core/Scalar.h>
#include <c10/core/ScalarType.h>

#include "base/type.h"
#include "engine/value.h"

namespace torus::aten {

/// Throws TypeError for a dtype that the device does not have.
DType dtype_of(c10::ScalarType type);
bool has_dtype(c10::ScalarType type);
c10::ScalarType scalar_type_of(DType dtype);

/// Whether `dtype` holds `number`, but for rounding.
bool fits(const c10::Scalar& number, c10::ScalarType dtype);
/// Casts as PyTorch's kernels do, which may wrap around.
engine::Scalar to_device_scalar(const c10::Scalar& number, DType dtype);

}  // namespace torus::aten
