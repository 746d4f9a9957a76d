// Sorting, top-k and other order statistics. NaN is larger than any number, and ties keep their
// order.

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

Values sorted(Value self, int64_t dim, bool descending) {
  const int64_t axis = axis_of(self, dim);
  const Values results = sort_with_positions(at_least_1d(self), axis, descending);
  return {reshape(results[0], self.dims()), reshape(convert(results[1], DType::kI64), self.dims())};
}

/// Numbers in the order of `x`, or in the opposite one, with no NaN among them. A float's magnitude
/// moves down by one step, which leaves infinity for NaN.
Value sort_keys(Value x, bool largest) {
  if (!is_float(x.dtype())) return largest ? convert(x, DType::kI32) : ~convert(x, DType::kI32);
  const auto word = [&](int64_t bits) { return x.builder().integer(DType::kI32, bits); };
  const Value bits = bitcast(convert(x, DType::kF32), DType::kI32);
  const Value size = max(min(bits & word(0x7fffffff), word(0x7f800001)) - 1, 0);
  const Value is_below = (bits < 0) & (size < word(0x7f800000));
  const Value is_negative = (largest ? is_below : ~is_below) & (size > 0);
  return bitcast(select(is_negative, size | word(0x80000000), size), DType::kF32);
}

Values largest_or_smallest(Value x, int64_t k, int64_t dim, bool largest, bool /*sorted*/) {
  constexpr int64_t kMostWithoutSort = 1024;
  const int64_t axis = axis_of(x, dim);
  require(x.dtype() != DType::kBool && k >= 0 && k <= at_least_1d(x).dim(axis),
          "k is out of range");
  const bool fits_keys = size_of(x.dtype()) <= 4 && x.dtype() != DType::kU32;
  if (fits_keys && x.rank() > 0 && x.elements() > 0 && k > 0 && k <= kMostWithoutSort) {
    const int64_t last = x.rank() - 1;
    const Value rows = move_axis(x, axis, last);
    const Value positions = top_k(sort_keys(rows, largest), k)[1];
    return {move_axis(take_along(rows, last, positions), last, axis),
            move_axis(convert(positions, DType::kI64), last, axis)};
  }
  Values results = sorted(x, dim, largest);
  if (x.rank() == 0) return results;
  return {narrow(results[0], axis, 0, k), narrow(results[1], axis, 0, k)};
}

/// The element whose rank `choose` gives for each sorted slice, and its position.
template <class Choose>
Values ranked(Value self, int64_t dim, bool keepdim, const Choose& choose) {
  const int64_t axis = axis_of(self, dim);
  const Value x = at_least_1d(self);
  require(x.dim(axis) > 0, "there is nothing to choose from");
  Values results = sort_with_positions(x, axis);
  Dims kept = x.dims();
  kept[axis] = 1;
  const Value rank = broadcast_to(choose(results[0], axis), kept);
  for (Value& result : results) {
    result = take_along(result, axis, rank);
    if (!keepdim || self.rank() == 0) result = squeeze(result, axis);
  }
  return {results[0], convert(results[1], DType::kI64)};
}

/// The lower of the two middle elements. Unless NaNs are ignored, the first of them wins.
Values median(bool ignore_nan, Value x, int64_t dim, bool keepdim) {
  require(x.dtype() != DType::kBool, "booleans have no median");
  return ranked(x, dim, keepdim, [&](Value ordered, int64_t axis) {
    const DType dtype = position_type(ordered.dim(axis));
    const Value numbers = unsqueeze(sum(convert(~is_nan(ordered), dtype), {axis}), axis);
    const Value middle = max(numbers - 1, 0) / 2;
    return ignore_nan ? middle : select(numbers < extent(ordered, {axis}, dtype), numbers, middle);
  });
}

void add_median(Registry& ops, const std::string& name, bool ignore_nan) {
  ops.add(name + ".dim",
          [=](Value x, int64_t dim, bool keepdim) { return median(ignore_nan, x, dim, keepdim); });
  ops.add(name, [=](Value x) {
    if (x.elements() > 0) return median(ignore_nan, flatten(x), 0, false)[0];
    return is_float(x.dtype()) ? like(x, kNaN) : lowest(x.builder(), x.dtype());
  });
}

Values kth_value(Value x, int64_t k, int64_t dim, bool keepdim) {
  require(x.dtype() != DType::kBool, "booleans cannot be ranked");
  return ranked(x, dim, keepdim, [&](Value ordered, int64_t axis) {
    require(k >= 1 && k <= ordered.dim(axis), "k is out of range");
    return x.builder().integer(position_type(k), k - 1);
  });
}

/// The last of the smallest of the most frequent elements.
Values mode(Value x, int64_t dim, bool keepdim) {
  return ranked(x, dim, keepdim, [](Value ordered, int64_t axis) {
    const Value at = positions_in(ordered, axis);
    const Value starts_run = ne(ordered, pad_axis(ordered, axis, 1, -1));
    const Value run_length = at - scan(Prim::kMaximum, select(starts_run, at, 0), axis);
    return unsqueeze(best_along(run_length, axis, true)[1], axis);
  });
}

TORUS_LOWERINGS(ops) {
  ops.add("sort", sorted).laid_out(Layout::kLikeInput);
  ops.add("sort.stable", [](Value x, optional<bool> /*stable*/, int64_t dim,
                            bool descending) { return sorted(x, dim, descending); })
      .laid_out(Layout::kLikeInput);
  ops.add("topk", largest_or_smallest);
  add_median(ops, "median", false);
  add_median(ops, "nanmedian", true);
  ops.add("kthvalue", kth_value).exclusive();
  ops.add("mode", mode);
}

}  // namespace
}  // namespace torus::ops
