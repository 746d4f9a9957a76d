// Where the decompositions run, and linear algebra in terms of them.

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_svd.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include <cfloat>

#include "aten/backend.h"
#include "aten/capture.h"
#include "aten/fallback.h"
#include "aten/operator.h"

namespace torus::aten {
namespace {

using at::Tensor;

bool is_for_lapack(const Tensor& matrices) {
  constexpr int64_t kLargestForJacobi = 32;
  return switches().hardware == Hardware::kHost && switches().allow_fallback &&
         Capture::current() == nullptr && matrices.dim() >= 2 &&
         std::min(matrices.size(-2), matrices.size(-1)) > kLargestForJacobi;
}

void decompose(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const torch::jit::Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  if (is_for_lapack(arguments[0].toTensor())) {
    std::ranges::move(
        fall_back(op, arguments,
                  "runs on LAPACK, since XLA's CPU plugin is slow for large matrices. A TPU would "
                  "run it as a program, and with TORUS_FALLBACK=error so does the plugin."),
        std::back_inserter(*stack));
  } else {
    const std::string& name = op.schema().name();
    std::ranges::move(Operator::named(name.substr(name.rfind(':') + 1)).call(arguments),
                      std::back_inserter(*stack));
  }
}

/// The solution of least norm, whichever driver is named. That only decides what else is returned.
std::tuple<Tensor, Tensor, Tensor, Tensor> least_squares(const Tensor& a, const Tensor& b,
                                                         std::optional<double> cutoff,
                                                         std::optional<std::string_view> named) {
  const std::string_view driver = named.value_or("gelsy");
  TORCH_CHECK(a.dim() >= 2, "torch.linalg.lstsq: input must have at least 2 dimensions.");
  TORCH_CHECK(b.dim() >= 1, "torch.linalg.lstsq: other must have at least 1 dimension.");
  TORCH_CHECK(a.dim() == b.dim() || a.dim() == b.dim() + 1,
              "torch.linalg.lstsq: input.dim() must be greater or equal to other.dim() and "
              "(input.dim() - other.dim()) <= 1");
  TORCH_CHECK(
      driver == "gels" || driver == "gelsy" || driver == "gelsd" || driver == "gelss",
      "torch.linalg.lstsq: parameter `driver` should be one of (gels, gelsy, gelsd, gelss)");
  const bool vectors = b.dim() == 1 || b.sizes() == a.sizes().slice(0, a.dim() - 1);
  const Tensor columns = vectors ? b.unsqueeze(-1) : b;
  const int64_t m = a.size(-2);
  const int64_t n = a.size(-1);
  TORCH_CHECK(columns.size(-2) == m, "torch.linalg.lstsq: input.size(-2) should match other.size(",
              vectors ? -1 : -2, ")");

  const auto [u, s, vh] = at::linalg_svd(a, /*full_matrices=*/false);
  const double epsilon = s.scalar_type() == at::kDouble ? DBL_EPSILON : FLT_EPSILON;
  const double relative = cutoff.value_or(epsilon * static_cast<double>(std::max(m, n)));
  const Tensor kept = s.gt(s.slice(-1, 0, 1).mul(relative < 0 ? epsilon : relative));
  const Tensor x =
      vh.mH().matmul(u.mH().matmul(columns).mul(at::where(kept, s.reciprocal(), 0).unsqueeze(-1)));

  const bool by_svd = driver == "gelsd" || driver == "gelss";
  const bool has_residuals = m > n && (driver == "gels" || (by_svd && kept.all().item<bool>()));
  const Tensor nothing = at::empty({0}, s.options());
  // LAPACK leaves the solution in columns that have room for the right-hand side.
  const Tensor solution =
      at::constant_pad_nd(x.mT(), {0, std::max<int64_t>(m - n, 0)}).mT().narrow(-2, 0, n);
  return {vectors ? solution.squeeze(-1) : solution,
          has_residuals ? a.matmul(x).sub(columns).abs().square().sum(-2) : nothing,
          driver == "gels" ? nothing.to(at::kLong) : kept.sum(-1), by_svd ? s : nothing.clone()};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  for (const char* name : {"_linalg_eigh", "_linalg_svd", "linalg_polar"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&decompose>());
  }
  m.impl("linalg_lstsq", TORCH_FN(least_squares));
}

}  // namespace torus::aten
