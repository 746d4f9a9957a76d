#include "aten/precision.h"

#include <ATen/Context.h>

#include "aten/backend.h"

namespace torus::aten {
namespace {

// On a TPU, float32 products take the one-pass path unless the user has chosen a precision.
ir::Precision chosen_precision() {
  if (const auto chosen = switches().precision.load()) return *chosen;
  switch (at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL)) {
    case at::Float32Precision::IEEE:
      return ir::Precision::kHighest;
    case at::Float32Precision::TF32:
      return ir::Precision::kHigh;
    default:
      return ir::Precision::kDefault;
  }
}

ir::Precision emulated_if_asked() {
  using enum ir::Precision;
  const ir::Precision chosen = chosen_precision();
  if (chosen == kHighest || !switches().emulate_precision) return chosen;
  return chosen == kDefault ? kEmulatedDefault : kEmulatedHigh;
}

}  // namespace

ir::Precision float32_precision(const ops::Lowering& /*lowering*/) { return emulated_if_asked(); }

uint8_t precision_settings() { return static_cast<uint8_t>(emulated_if_asked()); }

}  // namespace torus::aten
