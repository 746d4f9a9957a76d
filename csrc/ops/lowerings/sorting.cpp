// Sorting and top-k. NaN is larger than any number, and ties keep their order.

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

Values sorted(Value self, int64_t dim, bool descending) {
  const int64_t axis = axis_of(self, dim);
  const Value x = at_least_1d(self);
  const Value positions = x.builder().iota(position_type(x.dim(axis)), x.dims(), axis);
  const Values results = sort({x, positions}, axis, [&](const Values& pairs) {
    const Value low = pairs[descending ? 1 : 0];
    const Value high = pairs[descending ? 0 : 1];
    return Values{(low < high) | (is_nan(high) & ~is_nan(low))};
  });
  return {reshape(results[0], self.dims()), reshape(convert(results[1], DType::kI64), self.dims())};
}

Values top_k(Value x, int64_t k, int64_t dim, bool largest, bool /*sorted*/) {
  const int64_t axis = axis_of(x, dim);
  require(x.dtype() != DType::kBool && k >= 0 && k <= at_least_1d(x).dim(axis),
          "k is out of range");
  Values results = sorted(x, dim, largest);
  if (x.rank() == 0) return results;
  return {narrow(results[0], axis, 0, k), narrow(results[1], axis, 0, k)};
}

TORUS_LOWERINGS(ops) {
  ops.add("sort", sorted).laid_out(Layout::kLikeInput);
  ops.add("sort.stable", [](Value x, optional<bool> /*stable*/, int64_t dim,
                            bool descending) { return sorted(x, dim, descending); })
      .laid_out(Layout::kLikeInput);
  ops.add("topk", top_k);
}

}  // namespace
}  // namespace torus::ops
