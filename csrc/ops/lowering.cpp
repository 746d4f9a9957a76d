#include "ops/lowering.h"

namespace torus::ops {

Registry& Registry::global() {
  static auto& registry = *new Registry();
  return registry;
}

}  // namespace torus::ops
