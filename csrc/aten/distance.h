#pragma once

#include <span>

#include "base/type.h"

namespace torus::aten {

/// See `engine::AuditSettings`. It is infinite where only one of the two is NaN or infinite.
double distance_between(const Type& type, std::span<const std::byte> a,
                        std::span<const std::byte> b);

}  // namespace torus::aten
