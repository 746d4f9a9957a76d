#include "aten/distance.h"

#include <ATen/ops/from_blob.h>

#include "aten/dtypes.h"

namespace torus::aten {

double distance_between(const Type& type, std::span<const std::byte> a,
                        std::span<const std::byte> b) {
  const auto numbers = [&](std::span<const std::byte> bytes) {
    const DType part = real_type(type.dtype);
    return at::from_blob(const_cast<std::byte*>(bytes.data()), {std::ssize(bytes) / size_of(part)},
                         scalar_type_of(part))
        .to(at::kDouble);
  };
  if (std::ranges::equal(a, b)) return 0;
  const at::Tensor x = numbers(a);
  if (b.empty()) return x.abs().nan_to_num(0, 0).max().item<double>();
  const at::Tensor y = numbers(b);
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const at::Tensor is_same = x.eq(y).logical_or(x.isnan().logical_and(y.isnan()));
  const at::Tensor gaps = x.sub(y).abs().nan_to_num(kInfinity, kInfinity).masked_fill(is_same, 0);
  // A double cannot tell every two 64-bit integers apart.
  return std::max(gaps.max().item<double>(), is_inexact(type.dtype) ? 0.0 : 1.0);
}

}  // namespace torus::aten
