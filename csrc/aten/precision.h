#pragma once

#include "ir/reduce.h"

namespace torus::aten {

/// The level that PyTorch's setting or `torch.tpu.precision` asks for.
ir::Precision chosen_precision();
/// The level for as long as PyTorch's setting is untouched. At first it is the highest.
void set_precision_if_unset(ir::Precision level);

/// From now on convolutions follow cuDNN's switch for TF32, and not that of matmuls.
void let_cudnn_set_precision();

/// The chosen level, or its emulation.
ir::Precision float32_precision(bool of_convolution);

}  // namespace torus::aten
