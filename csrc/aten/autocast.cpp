// `torch.autocast("tpu")` follows the same lists of ops as on CUDA. Ops that those leave out, and
// that take no narrow floats, are widened as on the CPU.

#include <ATen/Operators.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>
#include <torch/library.h>

#include <span>
#include <sstream>

// PyTorch's macros expect to be inside its namespace.
namespace at::autocast {
namespace {

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

#define TORUS_NARROW(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define TORUS_FLOAT32(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define TORUS_FLOAT32_RESULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define TORUS_WIDEST(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)

constexpr const char* kWithoutNarrowFloats =
    "_lu_with_info binary_cross_entropy cholesky cholesky_inverse cholesky_solve ctc_loss.IntList "
    "ctc_loss.Tensor fake_quantize_per_tensor_affine fft_fft fft_fft2 fft_fftn fft_hfft fft_ifft "
    "fft_ifft2 fft_ifftn fft_ihfft fft_irfft fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn "
    "geqrf inverse linalg_cholesky linalg_cholesky_ex linalg_cond linalg_cond.p_str linalg_eig "
    "linalg_eigh linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv "
    "linalg_inv_ex linalg_lstsq linalg_matrix_rank linalg_matrix_rank.atol_rtol_float "
    "linalg_matrix_rank.atol_rtol_tensor linalg_matrix_rank.tol_tensor linalg_matrix_sqrth "
    "linalg_polar "
    "linalg_qr linalg_solve linalg_svd linalg_svdvals linalg_tensorinv linalg_tensorsolve lu_solve "
    "multilabel_margin_loss_forward nanquantile nanquantile.scalar orgqr ormqr pinverse polar qr "
    "quantile quantile.scalar stft stft.center svd triangular_solve view_as_complex";

void call_in_float32(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  for (c10::IValue& argument : std::span(*stack).last(op.schema().arguments().size())) {
    if (argument.isTensor()) argument = cached_cast(kFloat, argument.toTensor(), c10::kPrivateUse1);
  }
  op.callBoxed(stack);
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  AT_FORALL_LOWER_PRECISION_FP(TORUS_NARROW)
  AT_FORALL_FP32(TORUS_FLOAT32)
  AT_FORALL_FP32_SET_OPT_DTYPE(TORUS_FLOAT32_RESULT)
  AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(KERNEL_DIFFERENT_REDISPATCH_SIGNATURE_PRIVATEUSEONE)
  AT_FORALL_PROMOTE(TORUS_WIDEST)
  TORUS_WIDEST(index_copy)
  TORUS_WIDEST(grid_sampler_2d)
  TORUS_WIDEST(grid_sampler_3d)

  std::istringstream names(kWithoutNarrowFloats);
  for (std::string name; names >> name;) {
    // Versions of PyTorch differ in which of them they have.
    if (!c10::Dispatcher::singleton().findSchema(torch::jit::parseName("aten::" + name))) continue;
    m.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&call_in_float32>());
  }
}

}  // namespace
}  // namespace at::autocast
