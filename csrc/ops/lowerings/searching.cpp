// Finding values among others, and counting them into bins.

#include <bit>

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

/// Where each of `values` would go in its row of `sorted`. Both are [rows, elements].
Value binary_search(Value sorted, Value values, bool right) {
  const int64_t size = sorted.dim(1);
  const Value start = full(values.builder(), {position_type(2 * size), values.dims()}, 0);
  const auto rounds = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(size)));
  return loop_times(
      rounds, {start, start + static_cast<double>(size)},
      [&](Value /*round*/, const Values& range) {
        const Value middle = (range[0] + range[1]) / 2;
        const Value found = take_along(sorted, 1, middle);
        const Value onward = (range[0] < range[1]) & ~(right ? found > values : found >= values);
        return Values{select(onward, middle + 1, range[0]), select(onward, range[1], middle)};
      })[0];
}

Value search_sorted(Call& call, Value sorted, Value values, bool as_int32, bool right,
                    const optional<std::string>& side, Value sorter) {
  require(side.value_or("right") == "right" || (side == "left" && !right), "bad side");
  const Dims leading = axes_between(0, sorted.rank() - 1);
  require(sorted.rank() == 1 || (sorted.rank() > 1 && sorted.rank() == values.rank() &&
                                 pick(sorted.dims(), leading) == pick(values.dims(), leading)),
          "the values do not match the boundaries");
  if (sorter) {
    require(sorter.dtype() == DType::kI64 && sorter.dims() == sorted.dims(), "bad sorter");
    sorted = take_along(
        sorted, sorted.rank() - 1,
        checked_index(call, sorter, sorted.dim(-1), false, "sorter index {} is out of range"));
  }
  const int64_t rows = product(pick(sorted.dims(), leading));
  const Value places =
      binary_search(reshape(convert(sorted, call.common_dtype), {rows, sorted.dim(-1)}),
                    reshape(convert(values, call.common_dtype),
                            {rows, sorted.rank() == 1 ? values.elements() : values.dim(-1)}),
                    right || side == "right");
  return convert(reshape(places, values.dims()), as_int32 ? DType::kI32 : DType::kI64);
}

Value bucketize(Call& call, Value values, Value boundaries, bool as_int32, bool right) {
  require(boundaries.rank() == 1, "the boundaries must be a vector");
  return search_sorted(call, boundaries, values, as_int32, right, {}, {});
}

Value is_in(Call& call, Value elements, Value candidates, bool /*assume_unique*/, bool invert) {
  // Up to this many candidates, comparing every pair beats sorting them.
  constexpr int64_t kFewCandidates = 128;
  require(elements.dtype() != DType::kBool && candidates.dtype() != DType::kBool,
          "booleans are not searched");
  const Value x = reshape(convert(elements, call.common_dtype), {1, elements.elements()});
  const Value list = reshape(convert(candidates, call.common_dtype), {1, candidates.elements()});
  Value found = reduce(Prim::kOr, eq(unsqueeze(x, 2), list), {2});
  if (list.elements() > kFewCandidates) {
    const Value sorted = sort_with_positions(list, 1)[0];
    const Value searchable = select(is_nan(sorted), highest(call.builder, x.dtype()), sorted);
    found = eq(take_along(sorted, 1, binary_search(searchable, x, false)), x);
  }
  return reshape(invert ? ~found : found, elements.dims());
}

/// As on CUDA, integers are counted too. Equal bounds stand for those of the input.
Value histc(Call& call, Value self, int64_t bins, Value first, Value last) {
  require(bins > 0, "bins must be positive");
  const Value x = flatten(is_float(self.dtype()) ? widen(self) : convert(self, DType::kF32));
  Value low = convert(first, x.dtype());
  Value high = convert(last, x.dtype());
  if (x.elements() > 0) {
    const Value automatic = eq(low, high);
    low = select(automatic, reduce(Prim::kMinimum, x, {0}), low);
    high = select(automatic, reduce(Prim::kMaximum, x, {0}), high);
  }
  call.check(~(is_finite(low) & is_finite(high)), ErrorKind::kRuntime,
             "torch.histc: the range is not finite");
  call.check(low > high, ErrorKind::kRuntime, "torch.histc: max must be larger than min");
  const Value widening = convert(eq(low, high), x.dtype());
  // The CPU rounds the bounds as the elements were.
  const DType rounding = is_float(self.dtype()) ? self.dtype() : x.dtype();
  low = convert_through(low - widening, rounding, x.dtype());
  high = convert_through(high + widening, rounding, x.dtype());
  const auto count = static_cast<double>(bins);
  const Value bin = min(convert((x - low) * count / (high - low), position_type(bins)), count - 1);
  return convert(
      sum_into(convert((x >= low) & (x <= high), position_type(x.elements())), 0, bin, bins),
      self.dtype());
}

TORUS_LOWERINGS(ops) {
  ops.add("searchsorted.Tensor searchsorted.Scalar", search_sorted).promoting();
  ops.add("bucketize.Tensor bucketize.Scalar", bucketize).promoting();
  ops.add("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor", is_in).promoting();
  ops.add("histc", histc);
}

}  // namespace
}  // namespace torus::ops
