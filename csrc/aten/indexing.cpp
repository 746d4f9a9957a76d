// Kernels for ops whose shapes depend on data. Each reads one count from the device.

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/count_nonzero.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/nonzero_static.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

#include "aten/operator.h"

namespace torus::aten {
namespace {

using Indices = c10::List<std::optional<at::Tensor>>;

bool is_mask(const at::Tensor& index) {
  return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
}

at::Tensor nonzero(const at::Tensor& self) {
  const int64_t count = self.numel() == 0 ? 0 : at::count_nonzero(self).item<int64_t>();
  if (count == 0 || self.dim() == 0)
    return at::empty({count, self.dim()}, self.options().dtype(at::kLong));
  // PyTorch lays the coordinates out column by column.
  return at::nonzero_static(self, count).t().contiguous().t();
}

void check_mask(const at::Tensor& self, const at::Tensor& mask, int64_t axis) {
  TORCH_CHECK_INDEX(
      axis + mask.dim() <= self.dim() && mask.sizes() == self.sizes().slice(axis, mask.dim()),
      "The shape of the mask ", mask.sizes(), " does not match the shape of the indexed tensor ",
      self.sizes(), " at index ", axis);
}

/// Masks become one index for each of their dimensions, and all move to the device.
Indices integer_indices(const at::Tensor& self, const Indices& indices) {
  Indices result;
  for (const std::optional<at::Tensor> index : indices) {
    if (!index || !index->defined()) {
      result.push_back(std::nullopt);
      continue;
    }
    TORCH_CHECK(index->is_cpu() || index->device() == self.device(),
                "indices should be either on cpu or on the same device as the indexed tensor (",
                self.device(), ")");
    if (!is_mask(*index)) {
      result.push_back(index->to(self.device()));
      continue;
    }
    check_mask(self, *index, static_cast<int64_t>(result.size()));
    for (const at::Tensor& column : index->nonzero().to(self.device()).unbind(1))
      result.push_back(column);
  }
  return result;
}

at::Tensor index(const at::Tensor& self, const Indices& indices) {
  static Operator& lowered = Operator::named("index.Tensor");
  return lowered.call({self, integer_indices(self, indices)})[0];
}

void check_put_overlap(const at::Tensor& self, const Indices& indices, const at::Tensor& values,
                       bool accumulate) {
  c10::SmallVector<at::Tensor, 4> given;
  for (const std::optional<at::Tensor> index : indices) {
    if (index && index->defined()) given.push_back(*index);
  }
  // The CPU takes this for `masked_fill_`.
  if (!accumulate && values.numel() == 1 && given.size() == 1 && is_mask(given[0])) return;
  at::assert_no_overlap(self, values);
  for (const at::Tensor& index : given) at::assert_no_overlap(self, index);
}

at::Tensor& index_put(at::Tensor& self, const Indices& indices, const at::Tensor& values,
                      bool accumulate, bool unsafe) {
  check_put_overlap(self, indices, values, accumulate);
  // `x[mask] = number` needs no count.
  const at::Tensor only =
      indices.size() == 1 ? indices.get(0).value_or(at::Tensor()) : at::Tensor();
  if (only.defined() && only.scalar_type() == at::kBool && values.dim() == 0 && !accumulate &&
      values.dtype() == self.dtype()) {
    check_mask(self, only, 0);
    Dims sizes = only.sizes().vec();
    sizes.resize(self.dim(), 1);
    return self.masked_fill_(only.to(self.device()).view(sizes), values);
  }
  static Operator& lowered = Operator::named("_index_put_impl_");
  lowered.call({self, integer_indices(self, indices), values, accumulate, unsafe});
  return self;
}

at::Tensor masked_select(const at::Tensor& self, const at::Tensor& mask) {
  TORCH_CHECK(mask.scalar_type() == at::kBool, "masked_select: expected BoolTensor for mask");
  const Dims sizes = at::infer_size(self.sizes(), mask.sizes());
  return aten::index(self.expand(sizes).flatten(), Indices{mask.expand(sizes).flatten()});
}

at::Tensor repeat_interleave(const at::Tensor& repeats, std::optional<int64_t> size) {
  static Operator& lowered = Operator::named("repeat_interleave.Tensor");
  if (!size) size = std::max<int64_t>(repeats.sum().item<int64_t>(), 0);
  return lowered.call({repeats, size})[0];
}

at::Tensor bincount(const at::Tensor& self, const std::optional<at::Tensor>& weights,
                    int64_t least) {
  TORCH_CHECK(least >= 0, "minlength should be >= 0");
  TORCH_CHECK_NOT_IMPLEMENTED(c10::isIntegralType(self.scalar_type(), false),
                              "\"bincount\" not implemented for '", self.scalar_type(), "'");
  const at::Tensor bins = self.to(at::kLong);
  if (self.dim() == 1 && self.numel() == 0) return bins.new_zeros({least});
  const auto [low, high] = bins.aminmax();
  const at::Tensor range = at::stack({low, high}).cpu();
  TORCH_CHECK(self.dim() == 1 && range[0].item<int64_t>() >= 0,
              "bincount only supports 1-d non-negative integral inputs.");
  at::Tensor amounts = bins.new_ones(self.sizes());
  if (weights && weights->defined()) {
    TORCH_CHECK(weights->sizes() == self.sizes(),
                "weights should be 1-d and have the same length as input");
    amounts = weights->to(weights->scalar_type() == at::kFloat ? at::kFloat : at::kDouble);
  }
  return amounts.new_zeros({std::max(range[1].item<int64_t>() + 1, least)})
      .index_add_(0, bins, amounts);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("nonzero", TORCH_FN(nonzero));
  m.impl("index.Tensor", TORCH_FN(index));
  m.impl("_index_put_impl_", TORCH_FN(index_put));
  m.impl("repeat_interleave.Tensor", TORCH_FN(repeat_interleave));
  m.impl("bincount", TORCH_FN(bincount));
  m.impl("masked_select", TORCH_FN(masked_select));
}

}  // namespace torus::aten
