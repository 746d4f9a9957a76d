#pragma once

#include "ops/lowering.h"

namespace torus::aten {

/// How the float32 products of `lowering` are to be computed now.
ir::Precision float32_precision(const ops::Lowering& lowering);

/// Differs whenever that would, for any lowering.
uint8_t precision_settings();

}  // namespace torus::aten
