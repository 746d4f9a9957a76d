#pragma once

// A collective takes and gives one flat tensor of real numbers. These go to and from the user's.

#include <optional>
#include <vector>

#include "distributed/work.h"

namespace torus::distributed {

using Tensors = std::vector<at::Tensor>;

at::Tensor as_real(const at::Tensor& tensor);
/// How many real numbers it has.
int64_t count_of(const at::Tensor& tensor);
Dims counts_in(const Tensors& tensors);

at::Tensor padded_to(const at::Tensor& tensor, int64_t room);
/// End to end, each padded to `room` if that is given.
at::Tensor joined(const Tensors& tensors, std::optional<int64_t> room = std::nullopt);

Work::Delivery into(const at::Tensor& target);
/// Each target takes its elements from the start of its own `rooms`.
Work::Delivery into_each(const Tensors& targets, const Dims& rooms);

}  // namespace torus::distributed
