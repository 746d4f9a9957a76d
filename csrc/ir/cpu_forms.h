#pragma once

#include "ir/graph.h"

namespace torus::ir {

/// The compiler that a program is printed for.
enum class Dialect : uint8_t { kAccelerator, kCpu };

/// The same function, with the forms that XLA's CPU compiler runs much faster. Empty if it needs
/// none. They rely on `disabled_cpu_passes`.
std::optional<Graph> with_cpu_forms(const Graph& graph);

/// For the flag `xla_disable_hlo_passes`. A user's kernel needs passes that our own forms replace.
std::string disabled_cpu_passes(bool has_kernels);

}  // namespace torus::ir
