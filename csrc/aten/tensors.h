#pragma once

#include <c10/core/Storage.h>

namespace torus::aten {

/// Keeps as much of the contents as fits. Views of the storage stay views of it.
void resize_storage(const c10::Storage& storage, int64_t bytes);

}  // namespace torus::aten
