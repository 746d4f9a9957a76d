// Kernels that are a little work in front of a lowering, or in terms of other ops.

#include <ATen/native/TypeProperties.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "aten/operator.h"

namespace torus::aten {
namespace {

using Optional = const std::optional<at::Tensor>&;

at::Tensor cat(const at::ITensorListRef& tensors, int64_t dim) {
  static Operator& lowered = Operator::named("cat");
  TORCH_CHECK_VALUE(!tensors.empty(), "torch.cat(): expected a non-empty list of Tensors");
  const c10::ScalarType dtype = at::native::result_type(tensors);
  c10::List<at::Tensor> promoted;
  for (const at::Tensor& tensor : tensors) {
    promoted.push_back(tensor.scalar_type() == dtype ? tensor : tensor.to(dtype));
  }
  return lowered.call({promoted, dim})[0];
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> batch_norm(const at::Tensor& input, Optional weight,
                                                          Optional bias, Optional running_mean,
                                                          Optional running_variance, bool training,
                                                          double momentum, double eps) {
  static Operator& lowered = Operator::named("native_batch_norm");
  const Operator::Results results =
      lowered.call({input, weight, bias, running_mean, running_variance, training, momentum, eps});
  if (results.size() > 3 && running_mean && running_variance) {
    // Through `tensor_data`, since autograd has saved both and must not see a new version.
    running_mean->tensor_data().copy_(results[3]);
    running_variance->tensor_data().copy_(results[4]);
  }
  return {results[0], results[1], results[2]};
}

/// One more than the largest integer that `random_` draws by default. For int64 it wraps around.
int64_t default_end(c10::ScalarType dtype) {
  switch (dtype) {
    case at::kBool:
      return 2;
    case at::kBFloat16:
      return (1 << 8) + 1;
    case at::kHalf:
      return (1 << 11) + 1;
    case at::kFloat:
      return (1 << 24) + 1;
    case at::kDouble:
      return (int64_t{1} << 53) + 1;
    default:
      return static_cast<int64_t>(
          uint64_t{2} << (8 * c10::elementSize(dtype) - (c10::isSignedType(dtype) ? 2 : 1)));
  }
}

at::Tensor& random_from(at::Tensor& self, int64_t from, std::optional<int64_t> to,
                        std::optional<at::Generator> generator) {
  static Operator& lowered = Operator::named("random_.from");
  // With no elements, the CPU's kernel checks the bounds and draws nothing.
  at::empty({0}, self.scalar_type()).random_(from, to);
  lowered.call({self, from, to.value_or(default_end(self.scalar_type())), std::move(generator)});
  return self;
}

at::Tensor& eye(int64_t rows, int64_t columns, at::Tensor& out) {
  TORCH_CHECK(rows >= 0 && columns >= 0, "eye: sizes must be greater or equal to 0, got ", rows,
              " and ", columns);
  out.resize_({rows, columns}).fill_(1).tril_().triu_();
  return out;
}

bool equal(const at::Tensor& a, const at::Tensor& b) {
  TORCH_CHECK(a.device() == b.device(),
              "Expected all tensors to be on the same device, but found at least two devices, ",
              a.device(), " and ", b.device(), "!");
  return a.sizes() == b.sizes() && a.eq(b).all().item<bool>();
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("cat", TORCH_FN(cat));
  m.impl("native_batch_norm", TORCH_FN(batch_norm));
  m.impl("equal", TORCH_FN(equal));
  m.impl("zero_", [](at::Tensor& self) -> at::Tensor& { return self.fill_(0); });
  m.impl("eye.m_out", TORCH_FN(eye));
  m.impl("eye.out",
         [](int64_t size, at::Tensor& out) -> at::Tensor& { return eye(size, size, out); });

  m.impl("random_.from", TORCH_FN(random_from));
  m.impl("random_.to",
         [](at::Tensor& self, int64_t to, std::optional<at::Generator> generator) -> at::Tensor& {
           return random_from(self, 0, to, std::move(generator));
         });
  m.impl("random_", [](at::Tensor& self, std::optional<at::Generator> generator) -> at::Tensor& {
    return random_from(self, 0, std::nullopt, std::move(generator));
  });
}

}  // namespace torus::aten
