#include "distributed/packing.h"

#include <ATen/ATen.h>

namespace torus::distributed {
namespace {

at::Tensor flat(const at::Tensor& tensor) { return as_real(tensor).reshape(-1); }

/// Copies the elements of the contiguous `source` from `start` on.
void fill_from(const at::Tensor& target, const at::Tensor& source, int64_t start = 0) {
  if (target.numel() == 0) return;
  const int64_t count = count_of(target);
  const at::Tensor part =
      count == source.numel() ? source : source.view(-1).narrow(0, start, count);
  target.copy_(target.is_complex() ? at::view_as_complex(part.view({-1, 2})).view(target.sizes())
                                   : part.view(target.sizes()));
}

}  // namespace

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : tensor;
}

int64_t count_of(const at::Tensor& tensor) {
  return tensor.numel() * (tensor.is_complex() ? 2 : 1);
}

Work::Delivery into(const at::Tensor& target) {
  return [target](const at::Tensor& result) { fill_from(target, result); };
}

Work::Delivery into_each(const Tensors& targets, const Dims& rooms) {
  return [targets, rooms](const at::Tensor& result) {
    int64_t start = 0;
    for (size_t i = 0; i < targets.size(); start += rooms[i++])
      fill_from(targets[i], result, start);
  };
}

Dims counts_in(const Tensors& tensors) {
  Dims counts;
  std::ranges::transform(tensors, std::back_inserter(counts), count_of);
  return counts;
}

at::Tensor padded_to(const at::Tensor& tensor, int64_t room) {
  const int64_t missing = room - count_of(tensor);
  return missing == 0 ? flat(tensor) : at::cat({flat(tensor), flat(tensor).new_zeros(missing)});
}

at::Tensor joined(const Tensors& tensors, std::optional<int64_t> room) {
  Tensors parts;
  for (const at::Tensor& tensor : tensors)
    parts.push_back(padded_to(tensor, room.value_or(count_of(tensor))));
  return at::cat(parts);
}

}  // namespace torus::distributed
