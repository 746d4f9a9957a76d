// Ops in which an element's place depends on how many come before it.

#include <algorithm>

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

Value nonzero_static(Value self, int64_t size, int64_t filler) {
  Builder& builder = self.builder();
  require(size >= 0, "the size must not be negative");
  if (self.rank() == 0 || self.elements() == 0) {
    return broadcast_to(builder.integer(DType::kI64, filler), {size, self.rank()});
  }
  const DType dtype = position_type(std::max(self.elements(), size));
  const auto number = [&](int64_t n) { return builder.integer(dtype, n); };
  // Each nonzero element sends its position to the row that its running count names.
  const Value present = flatten(ne(self, 0));
  const Value row = select(present, scan(Prim::kAdd, convert(present, dtype), 0) - 1, number(size));
  const Value found = scatter(full(builder, {dtype, {size}}, -1), {0}, {row},
                              builder.iota(dtype, present.dims(), 0), replace);
  Values columns;
  int64_t stride = self.elements();
  for (const int64_t length : self.dims()) {
    stride /= length;
    const Value coordinate = convert(found / number(stride) % number(length), DType::kI64);
    columns.push_back(
        reshape(select(found < 0, builder.integer(DType::kI64, filler), coordinate), {size, 1}));
  }
  return concatenate(columns, 1);
}

Value masked_scatter(Call& call, Value self, Value mask, Value source) {
  require_same_dtype({self, source});
  require(mask.dtype() == DType::kBool, "expected a boolean mask");
  // Where the mask is the same along the last axes, whole rows move.
  int64_t row = 1;
  for (int64_t back = 1; back <= self.rank() && self.elements() > 0; ++back) {
    const int64_t axis = mask.rank() - back;
    if (axis >= 0 && mask.dim(axis) != 1 && !call.repeats_along(mask, axis)) break;
    row *= self.dim(-back);
  }
  mask = broadcast_to(mask, self.dims());
  const int64_t rows = self.elements() / row;
  const int64_t given = source.elements() / row;
  const DType dtype = position_type(std::max(rows, given));
  const Value wanted = flatten(narrow(reshape(mask, {rows, row}), 1, 0, 1));
  const Value taken = scan(Prim::kAdd, convert(wanted, dtype), 0);
  call.check(taken > call.builder.integer(dtype, given), ErrorKind::kRuntime,
             "Number of elements of source < number of ones in mask");
  const Value table = reshape(narrow(flatten(source), 0, 0, given * row), {given, row});
  return select(mask, reshape(gather(table, {0}, {taken - 1}), self.dims()), self);
}

/// The aten layer has made `size` present.
Value repeat_positions(Call& call, Value repeats, optional<int64_t> given) {
  const int64_t size = given.value_or(0);
  require(repeats.rank() == 1 && (repeats.dtype() == DType::kI64 || repeats.dtype() == DType::kI32),
          "expected a vector of counts");
  call.check(repeats < 0, ErrorKind::kRuntime, "repeats can not be negative");
  const Value total = sum(repeats, {0});
  call.check(ne(total, call.builder.integer(total.dtype(), size)), ErrorKind::kRuntime,
             str("allocated size does not match required size: output_size is ", size,
                 ", and the repeats sum to {}"),
             total);
  const DType dtype = position_type(std::max(size, repeats.dim(0)));
  const Value ends = scan(Prim::kAdd, convert(repeats, dtype), 0);
  return convert(scan(Prim::kAdd, sum_into(full(call.builder, ends.type(), 1), 0, ends, size), 0),
                 repeats.dtype());
}

TORUS_LOWERINGS(ops) {
  ops.add("nonzero_static", nonzero_static).complex();
  ops.add("masked_scatter_", masked_scatter).complex();
  ops.add("repeat_interleave.Tensor", repeat_positions).wrapped();
}

}  // namespace
}  // namespace torus::ops
