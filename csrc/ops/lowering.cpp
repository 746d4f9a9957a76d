#include "ops/lowering.h"

namespace torus::ops {

Value convert_through(Value x, DType narrow, DType wide) {
  x = ir::convert(x, narrow);
  return narrow == wide ? x : x.builder().add(ir::Prim::kConvert, {wide, x.dims()}, {x});
}

Registry& Registry::global() {
  static auto& registry = *new Registry();
  return registry;
}

}  // namespace torus::ops
