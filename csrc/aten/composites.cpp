// Kernels that are a little work in front of a lowering, or in terms of other ops.

#include <ATen/native/TypeProperties.h>
#include <ATen/ops/_embedding_bag_dense_backward.h>
#include <ATen/ops/_embedding_bag_sparse_backward.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "aten/backend.h"
#include "aten/capture.h"
#include "aten/compiled_call.h"
#include "aten/errors.h"
#include "aten/operator.h"
#include "aten/out_forms.h"
#include "aten/storage.h"

namespace torus::aten {
namespace {

using Optional = const std::optional<at::Tensor>&;

// XLA's compile time grows faster than the number of operands, so a long list is joined in groups.
constexpr size_t kLongestCat = 128;
constexpr size_t kCatGroup = 64;

/// An error must count the tensors as the user does, so it cannot come from a group.
bool can_be_joined(const std::vector<at::Tensor>& tensors, int64_t dim) {
  Dims wanted;
  return std::ranges::all_of(tensors, [&](const at::Tensor& tensor) {
    Dims sizes = tensor.sizes().vec();
    if (sizes == Dims{0}) return true;
    if (dim < -tensor.dim() || dim >= tensor.dim()) return false;
    sizes[dim < 0 ? dim + tensor.dim() : dim] = 0;
    if (wanted.empty()) wanted = sizes;
    return sizes == wanted;
  });
}

/// Lets equal groups share one program, wherever the queue may be cut.
void cut_queue_of(const at::Tensor& tensor) {
  if (switches().mode == engine::Mode::kFused && CompiledCall::current() == nullptr &&
      Capture::current() == nullptr && on_device(tensor)) {
    translating_errors([&] { runtime().device(tensor.device().index()).flush(); });
  }
}

at::Tensor join(const std::vector<at::Tensor>& tensors, int64_t dim) {
  static Operator& lowered = Operator::named("cat");
  if (tensors.size() <= kLongestCat || !can_be_joined(tensors, dim)) {
    return lowered.call({tensors, dim})[0];
  }
  cut_queue_of(tensors[0]);
  std::vector<at::Tensor> groups;
  for (size_t first = 0; first < tensors.size(); first += kCatGroup) {
    const size_t count = std::min(kCatGroup, tensors.size() - first);
    groups.push_back(lowered.call({at::TensorList(tensors).slice(first, count), dim})[0]);
    cut_queue_of(groups.back());
  }
  return join(groups, dim);
}

at::Tensor cat(const at::ITensorListRef& tensors, int64_t dim) {
  TORCH_CHECK_VALUE(!tensors.empty(), "torch.cat(): expected a non-empty list of Tensors");
  const c10::ScalarType dtype = at::native::result_type(tensors);
  std::vector<at::Tensor> promoted;
  for (const at::Tensor& tensor : tensors) {
    promoted.push_back(tensor.scalar_type() == dtype ? tensor : tensor.to(dtype));
  }
  return join(promoted, dim);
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

at::Tensor& uniform(at::Tensor& self, double from, double to,
                    std::optional<at::Generator> generator) {
  static Operator& lowered = Operator::named("uniform_");
  // With no elements, the CPU's kernel checks the bounds only for real numbers.
  at::empty({0}, c10::toRealValueType(self.scalar_type())).uniform_(from, to);
  lowered.call({self, from, to, std::move(generator)});
  return self;
}

at::Tensor& eye(int64_t rows, int64_t columns, at::Tensor& out) {
  TORCH_CHECK(rows >= 0, "n must be greater or equal to 0, got ", rows);
  TORCH_CHECK(columns >= 0, "m must be greater or equal to 0, got ", columns);
  out.resize_({rows, columns}).fill_(1).tril_().triu_();
  return out;
}

at::Tensor embedding_bag_backward(const at::Tensor& grad, const at::Tensor& ids,
                                  const at::Tensor& offsets, const at::Tensor& bags,
                                  const at::Tensor& sizes, const at::Tensor& winners, int64_t rows,
                                  bool scale_by_frequency, int64_t mode, bool sparse,
                                  Optional weights, int64_t padding_index) {
  if (sparse) {
    // Ids after a closing offset are in a bag past the last, whose gradient is zero.
    const auto with_spare = [](const at::Tensor& x, int number) {
      return at::cat({x, x.new_full(x.dim() == 1 ? Dims{1} : Dims{1, x.size(1)}, number)});
    };
    return at::_embedding_bag_sparse_backward(with_spare(grad, 0), ids, offsets, bags,
                                              with_spare(sizes, 1), rows, scale_by_frequency, mode,
                                              weights, padding_index);
  }
  return at::_embedding_bag_dense_backward(grad, ids, bags, sizes, winners, rows,
                                           scale_by_frequency, mode, weights, padding_index);
}

// A constant fill takes no memory, which is all that autograd wants of this op.
at::Tensor zeros(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                 std::optional<bool> pin_memory) {
  return at::empty(sizes, dtype, layout, device, pin_memory, std::nullopt).zero_();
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
  m.impl("_embedding_bag_backward", TORCH_FN(embedding_bag_backward));
  m.impl("_efficientzerotensor", TORCH_FN(zeros));
  m.impl("conj_physical.out", [](const at::Tensor& self, at::Tensor& out) -> at::Tensor& {
    return write_out(self.conj_physical(), out);
  });
  m.impl("mvlgamma.out", [](const at::Tensor& self, int64_t order, at::Tensor& out) -> at::Tensor& {
    return write_out(self.mvlgamma(order), out);
  });
  m.impl("equal", TORCH_FN(equal));
  m.impl("zero_", [](at::Tensor& self) -> at::Tensor& { return self.fill_(0); });
  m.impl("eye.m_out", TORCH_FN(eye));
  m.impl("eye.out",
         [](int64_t size, at::Tensor& out) -> at::Tensor& { return eye(size, size, out); });

  m.impl("uniform_", TORCH_FN(uniform));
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
