// `torch.autocast("tpu")` follows the same lists of ops as on CUDA.

#include <ATen/Operators.h>
#include <ATen/autocast_mode.h>
#include <torch/library.h>

// PyTorch's macros expect to be inside its namespace.
namespace at::autocast {
namespace {

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

#define TORUS_NARROW(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define TORUS_FLOAT32(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define TORUS_FLOAT32_RESULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define TORUS_WIDEST(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  AT_FORALL_LOWER_PRECISION_FP(TORUS_NARROW)
  AT_FORALL_FP32(TORUS_FLOAT32)
  AT_FORALL_FP32_SET_OPT_DTYPE(TORUS_FLOAT32_RESULT)
  AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(KERNEL_DIFFERENT_REDISPATCH_SIGNATURE_PRIVATEUSEONE)
  AT_FORALL_PROMOTE(TORUS_WIDEST)
}

}  // namespace
}  // namespace at::autocast
