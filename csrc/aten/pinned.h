#pragma once

#include <c10/core/Allocator.h>

namespace torus::aten {

/// Serves `pin_memory`. The plugin stages transfers itself, so this is ordinary host memory.
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);

}  // namespace torus::aten
