#pragma once

#include "ops/lowering.h"

namespace torus::aten {

/// The level that PyTorch's setting or `torch.tpu.precision` asks for.
ir::Precision chosen_precision();
/// The level for as long as PyTorch's setting is untouched. At first it is the highest.
void set_precision_if_unset(ir::Precision level);

/// How the float32 products of `lowering` are to be computed now.
ir::Precision float32_precision(const ops::Lowering& lowering);

/// Differs whenever that would, for any lowering.
uint8_t precision_settings();

}  // namespace torus::aten
