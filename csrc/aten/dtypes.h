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

/// Casts as PyTorch's kernels do. If `checked`, a number that does not fit is an error.
engine::Scalar to_device_scalar(const c10::Scalar& number, DType dtype, bool checked);

}  // namespace torus::aten
