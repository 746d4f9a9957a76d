#pragma once

#include <torch/library.h>

#include "aten/operator.h"

namespace torus::aten {

/// A kernel that calls `lowered` without taking references to its arguments, if `schema` has one of
/// the common forms. A second reference to a tensor of Python's costs taking the GIL twice.
std::optional<torch::CppFunction> unboxed_kernel(const c10::FunctionSchema& schema,
                                                 Operator& lowered);

}  // namespace torus::aten
