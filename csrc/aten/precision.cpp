#include "aten/precision.h"

#include <ATen/Context.h>

#include <algorithm>
#include <atomic>

#include "aten/backend.h"

namespace torus::aten {
namespace {

std::atomic<ir::Precision> precision_if_unset = ir::Precision::kHighest;
std::atomic<bool> follows_cudnn = false;

at::Float32Precision matmul_setting(at::Float32Backend backend) {
  return at::globalContext().float32Precision(backend, at::Float32Op::MATMUL);
}

ir::Precision convolution_precision() {
  const ir::Precision of_matmuls = chosen_precision();
  if (!follows_cudnn || switches().precision.load() || of_matmuls == ir::Precision::kDefault) {
    return of_matmuls;
  }
  const auto setting =
      at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV);
  return setting == at::Float32Precision::TF32 ? ir::Precision::kHigh : ir::Precision::kHighest;
}

}  // namespace

// `float32MatmulPrecision` would raise once PyTorch's old and new switches have both been used.
// Only the CPU's switch tells "medium" from "high", and `allow_tf32` sets only CUDA's.
ir::Precision chosen_precision() {
  using enum at::Float32Precision;
  if (const auto chosen = switches().precision.load()) return *chosen;
  const at::Float32Precision of_cpu = matmul_setting(at::Float32Backend::MKLDNN);
  if (of_cpu == BF16) return ir::Precision::kDefault;
  if (of_cpu == TF32) return ir::Precision::kHigh;
  const ir::Precision most = of_cpu == IEEE ? ir::Precision::kHighest : precision_if_unset.load();
  const bool allows_tf32 = matmul_setting(at::Float32Backend::CUDA) == TF32;
  return allows_tf32 ? std::min(most, ir::Precision::kHigh) : most;
}

void set_precision_if_unset(ir::Precision level) { precision_if_unset = level; }

void let_cudnn_set_precision() { follows_cudnn = true; }

ir::Precision float32_precision(bool of_convolution) {
  using enum ir::Precision;
  const ir::Precision chosen = of_convolution ? convolution_precision() : chosen_precision();
  if (chosen == kHighest || !switches().emulate_precision) return chosen;
  return chosen == kDefault ? kEmulatedDefault : kEmulatedHigh;
}

}  // namespace torus::aten
