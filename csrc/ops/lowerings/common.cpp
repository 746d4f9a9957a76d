#include "ops/lowerings/common.h"

#include <algorithm>

namespace torus::ops {

int64_t axis_of(Value x, int64_t dim) {
  const int64_t rank = std::max<int64_t>(x.rank(), 1);
  require(dim >= -rank && dim < rank, "dimension ", dim, " is out of range");
  return dim < 0 ? dim + rank : dim;
}

Dims axes_of(Value x, const optional<Dims>& dims) {
  if (!dims || dims->empty()) return all_axes(x);
  Dims axes;
  for (const int64_t dim : *dims) axes.push_back(axis_of(x, dim));
  std::ranges::sort(axes);
  require(std::ranges::adjacent_find(axes) == axes.end(), "a dimension is given twice");
  return x.rank() == 0 ? Dims{} : axes;
}

Dims per_axis(const Dims& values, int64_t count) {
  require(values.size() == 1 || std::ssize(values) == count, "expected 1 or ", count, " values");
  return values.size() == 1 ? Dims(count, values[0]) : values;
}

Value widen(Value x) {
  require(is_float(x.dtype()) && size_of(x.dtype()) > 1, "expected a floating-point tensor");
  return convert(x, compute_type(x.dtype()));
}

void require_same_dtype(const Values& tensors) {
  for (const Value& tensor : tensors) {
    require(!tensor || tensor.dtype() == tensors[0].dtype(), "expected tensors of one dtype");
  }
}

Value per_channel(Value vector, Value x) {
  return broadcast(convert(reshape(vector, {x.dim(1)}), x.dtype()), x.dims(), {1});
}

DType position_type(int64_t size) {
  return size < std::numeric_limits<int32_t>::max() ? DType::kI32 : DType::kI64;
}

Value checked_index(Call& call, Value index, int64_t size, bool from_end, std::string message) {
  require(index.dtype() == DType::kI64 || index.dtype() == DType::kI32,
          "indices must be int64 or int32");
  if (position_type(size) == DType::kI64) index = convert(index, DType::kI64);
  const Value end = call.builder.integer(index.dtype(), size);
  const Value offset = from_end ? select(index < 0, index + end, index) : index;
  const Value outside = (offset < 0) | (offset >= end);
  call.check(outside, ErrorKind::kIndex, std::move(message), index);
  // Narrowing must not wrap a bad index into range, where a scatter would write to it.
  return convert(select(outside, end, offset), position_type(size));
}

Values better_of(const Values& pairs, bool largest) {
  const Value a = pairs[0];
  const Value b = pairs[2];
  const Value tied = eq(a, b) | (is_nan(a) & is_nan(b));
  const Value keep = select(tied, pairs[1] < pairs[3], (largest ? a > b : a < b) | is_nan(a));
  return {select(keep, a, b), select(keep, pairs[1], pairs[3])};
}

}  // namespace torus::ops
