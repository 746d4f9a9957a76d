// Running reductions.

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

/// Integers accumulate in int64, and narrow floats in float32.
auto running(Prim combine) {
  return [combine](Value x, int64_t dim, optional<DType> dtype) {
    const DType result = dtype.value_or(is_inexact(x.dtype()) ? x.dtype() : DType::kI64);
    // A count needs no more bits than a position.
    const bool counts = x.dtype() == DType::kBool && result == DType::kI64;
    const Value wide = convert(convert(at_least_1d(x), counts ? x.dtype() : result),
                               counts ? position_type(x.elements()) : compute_type(result));
    return convert(reshape(scan(combine, wide, axis_of(x, dim)), x.dims()), result);
  };
}

/// Among equals, and among NaNs, the latest wins.
auto running_extreme(bool largest) {
  return [largest](Value self, int64_t dim) {
    const int64_t axis = axis_of(self, dim);
    const Value x = at_least_1d(self);
    Builder& builder = x.builder();
    const Value backwards = -positions_in(x, axis);
    const Value worst = largest ? lowest(builder, x.dtype()) : highest(builder, x.dtype());
    const Values found = scan({x, backwards}, {worst, like(backwards, 1)}, axis,
                              [&](const Values& pairs) { return better_of(pairs, largest); });
    return Values{reshape(found[0], self.dims()),
                  reshape(convert(-found[1], DType::kI64), self.dims())};
  };
}

/// Each sum is kept apart from its largest exponent, so that a large exponent is rounded only once.
Value running_log_sum_exp(Value self, int64_t dim) {
  const Value x = widen(at_least_1d(self));
  const Values sums =
      scan({x, full(x.builder(), x.type(), 1)}, {like(x, -kInfinity), like(x, 0)},
           axis_of(self, dim), [](const Values& pairs) {
             const Value top = max(pairs[0], pairs[2]);
             const auto rescaled = [&](Value exponent, Value total) {
               return select(eq(exponent, top), total, total * exp(exponent - top));
             };
             return Values{top, rescaled(pairs[0], pairs[1]) + rescaled(pairs[2], pairs[3])};
           });
  return convert(reshape(sums[0] + log(sums[1]), self.dims()), self.dtype());
}

TORUS_LOWERINGS(ops) {
  ops.add("cumsum", running(Prim::kAdd)).complex().typed_by_out();
  ops.add("cumprod", running(Prim::kMultiply)).complex().typed_by_out();
  ops.add("cummax", running_extreme(true));
  ops.add("cummin", running_extreme(false));
  ops.add("_logcumsumexp", running_log_sum_exp);
}

}  // namespace
}  // namespace torus::ops
