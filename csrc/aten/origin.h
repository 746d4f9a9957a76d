#pragma once

#include <cstdint>

#include "engine/site.h"

namespace torus::aten {

/// Where in the user's program an op comes from.
struct Origin {
  engine::Site site;
  /// The backward pass that is running on this thread, or -1.
  int64_t phase = -1;
  /// The `_foreach_` call that is running on this thread, or 0.
  uint64_t foreach_call = 0;

  static Origin current();
};

bool in_backward();

/// While one exists, this thread's ops are the shares of one `_foreach_` call.
class ForeachScope {
 public:
  ForeachScope();
  ForeachScope(const ForeachScope&) = delete;
  ForeachScope& operator=(const ForeachScope&) = delete;
  ~ForeachScope();

 private:
  Origin origin_;
  const Origin* outer_;
};

}  // namespace torus::aten
