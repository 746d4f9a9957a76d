#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "aten/fallback_counts.h"

namespace torus::aten {

/// Runs `op` on the CPU with the arguments' real data, counts that, and warns once for each op.
torch::jit::Stack fall_back(
    const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
    std::string_view complaint =
        "has no TPU lowering for these arguments, so it runs on the CPU, which is slow. "
        "TORUS_FALLBACK=error makes this an error.");

/// Counts a fallback of `op`, and warns of its first. Throws if fallbacks are forbidden.
void note_fallback(const std::string& op, std::string_view complaint);

/// Runs `op` on the CPU with `stand_in` in place of each device tensor, to learn its errors or its
/// results' dtypes. No data leaves the device.
torch::jit::Stack rehearse(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                           const std::function<at::Tensor(const at::Tensor&)>& stand_in);

at::Tensor zeros_of_same_shape(const at::Tensor& tensor);

}  // namespace torus::aten
