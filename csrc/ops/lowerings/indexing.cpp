// Reading and writing at indices. Every index is checked on the device.

#include <algorithm>

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

Value replace(Value /*old*/, Value next) { return next; }
Value accumulate(Value old, Value next) { return old + next; }

Value index_along(Call& call, Value x, int64_t axis, Value index, bool from_end) {
  return checked_index(
      call, index, x.dim(axis), from_end,
      str("index {} is out of bounds for dimension ", axis, " with size ", x.dim(axis)));
}

/// Narrow floats add up in float32.
Value scatter_add(Value x, const Dims& axes, const Values& indices, Value updates) {
  require_same_dtype({x, updates});
  const DType wide = compute_type(x.dtype());
  return convert(scatter(convert(x, wide), axes, indices, convert(updates, wide), accumulate),
                 x.dtype());
}

Value embedding(Call& call, Value table, Value ids, int64_t /*padding_index*/,
                bool /*scale_by_frequency*/, bool /*sparse*/) {
  require(table.rank() == 2, "the weight must be 2-d");
  const std::string message =
      str("index {} is out of range for an embedding of ", table.dim(0), " rows");
  return gather(table, {0}, {checked_index(call, ids, table.dim(0), false, message)});
}

Value embedding_backward(Value grad, Value ids, int64_t rows, int64_t padding_index,
                         bool scale_by_frequency) {
  Builder& builder = grad.builder();
  Value g = reshape(widen(grad), {ids.elements(), grad.dim(-1)});
  ids = convert(flatten(ids), position_type(rows));
  if (scale_by_frequency) {
    const Value counts = scatter_add(full(builder, {g.dtype(), {rows}}, 0), {0}, {ids},
                                     full(builder, {g.dtype(), ids.dims()}, 1));
    g = g / broadcast(gather(counts, {0}, {ids}), g.dims(), {0});
  }
  g = select(broadcast(eq(ids, builder.integer(ids.dtype(), padding_index)), g.dims(), {0}), 0, g);
  return convert(scatter_add(full(builder, {g.dtype(), {rows, g.dim(1)}}, 0), {0}, {ids}, g),
                 grad.dtype());
}

/// The order of axes with `axis` first, which is how gathers and scatters see whole slices.
Dims axis_first(Value x, int64_t axis) { return joined({axis}, other_axes(x.rank(), {axis})); }

Value index_select(Call& call, Value self, int64_t dim, Value index) {
  const int64_t axis = axis_of(self, dim);
  const Value x = at_least_1d(self);
  require(index.rank() <= 1 && (self.rank() > 0 || index.elements() == 1),
          "the index must be a vector");
  const Value rows = gather(x, {axis}, {index_along(call, x, axis, flatten(index), false)});
  return self.rank() == 0 ? reshape(rows, {}) : transpose(rows, inverse(axis_first(x, axis)));
}

template <class Scatter>
Value write_slices(Call& call, Value self, int64_t dim, Value index, Value source,
                   const Scatter& write) {
  const int64_t axis = axis_of(self, dim);
  require(index.rank() <= 1 && source.rank() == self.rank(),
          "the index or the source has the wrong rank");
  const Value x = at_least_1d(self);
  const Value slices = transpose(at_least_1d(source), axis_first(x, axis));
  return reshape(
      write(x, Dims{axis}, Values{index_along(call, x, axis, flatten(index), false)}, slices),
      self.dims());
}

Value overwrite(Value x, const Dims& axes, const Values& indices, Value updates) {
  return scatter(x, axes, indices, updates, replace);
}

Value index_fill(Call& call, Value self, int64_t dim, Value index, Value filler) {
  const int64_t axis = axis_of(self, dim);
  require(index.rank() <= 1 && index.dtype() == DType::kI64 && filler.rank() == 0,
          "bad index or value");
  const Value x = at_least_1d(self);
  const Dims dims = joined({index.elements()}, pick(x.dims(), other_axes(x.rank(), {axis})));
  return reshape(overwrite(x, {axis}, {index_along(call, x, axis, flatten(index), true)},
                           broadcast_to(convert_checked(filler, x.dtype()), dims)),
                 self.dims());
}

/// For `gather` and `scatter`: a coordinate along every axis of `x`, for each element of `index`.
Values coordinates(Call& call, Value x, int64_t axis, Value index) {
  require(index.rank() == x.rank(), "the index must have the input's rank");
  const DType dtype = position_type(x.elements());
  Values result;
  for (int64_t i = 0; i < x.rank(); ++i) {
    require(i == axis || index.dim(i) <= x.dim(i), "the index is larger than the input");
    result.push_back(i == axis ? convert(index_along(call, x, axis, index, false), dtype)
                               : call.builder.iota(dtype, index.dims(), i));
  }
  return result;
}

Value gather_elements(Call& call, Value self, int64_t dim, Value index, bool /*sparse_grad*/) {
  const int64_t axis = axis_of(self, dim);
  if (index.elements() == 0) return full(call.builder, {self.dtype(), index.dims()}, 0);
  const Value x = at_least_1d(self);
  return reshape(gather(x, all_axes(x), coordinates(call, x, axis, at_least_1d(index))),
                 index.dims());
}

template <class Scatter>
Value write_elements(Call& call, Value self, int64_t dim, Value index, Value source,
                     const Scatter& write) {
  const int64_t axis = axis_of(self, dim);
  require_same_dtype({self, source});
  if (index.elements() == 0) return self;
  const Value x = at_least_1d(self);
  index = at_least_1d(index);
  source = at_least_1d(source);
  require(source.rank() == index.rank(), "the source must have the index's rank");
  const Value updates = slice(source, Dims(index.rank(), 0), index.dims(), Dims(index.rank(), 1));
  return reshape(write(x, all_axes(x), coordinates(call, x, axis, index), updates), self.dims());
}

/// `x[i, :, j]`, with integer indices only.
struct AdvancedIndex {
  AdvancedIndex(Call& call, Value x, const Values& list) {
    require(std::ssize(list) <= x.rank(), "too many indices");
    Dims batch;
    for (int64_t axis = 0; axis < std::ssize(list); ++axis) {
      if (!list[axis]) continue;
      axes.push_back(axis);
      batch = broadcast_dims(batch, list[axis].dims());
    }
    require(!axes.empty(), "expected at least one index");
    for (const int64_t axis : axes) {
      const Value index = product(batch) == 0 ? broadcast_to(list[axis], batch) : list[axis];
      indices.push_back(broadcast_to(
          convert(index_along(call, x, axis, index, true), position_type(x.elements())), batch));
    }

    // Adjacent indices put their shape where they stood; scattered ones put it first.
    const int64_t before = axes.back() - axes.front() + 1 == std::ssize(axes) ? axes.front() : 0;
    const Dims gathered = joined(batch, pick(x.dims(), other_axes(x.rank(), axes)));
    order = axes_between(0, std::ssize(gathered));
    std::rotate(order.begin(), order.begin() + std::ssize(batch),
                order.begin() + std::ssize(batch) + before);
    dims = pick(gathered, order);
  }

  Dims axes;
  Values indices;
  Dims order;  // From a gather's axes to the result's.
  Dims dims;
};

Value index(Call& call, Value x, const Values& list) {
  const AdvancedIndex where(call, x, list);
  return transpose(gather(x, where.axes, where.indices), where.order);
}

Value index_put(Call& call, Value x, const Values& list, Value values, bool add, bool /*unsafe*/) {
  const AdvancedIndex where(call, x, list);
  const Value updates = transpose(broadcast_to(values, where.dims), inverse(where.order));
  return (add ? scatter_add : overwrite)(x, where.axes, where.indices, updates);
}

Value nonzero_static(Value self, int64_t size, int64_t filler) {
  Builder& builder = self.builder();
  supported_if(self.rank() > 0 && self.elements() > 0);
  const DType dtype = position_type(std::max(self.elements(), size));
  const auto number = [&](int64_t n) { return builder.integer(dtype, n); };
  // Each nonzero element sends its position to the row that its running count names.
  const Value present = flatten(ne(self, 0));
  const Value row = select(present, scan(Prim::kAdd, convert(present, dtype), 0) - 1, number(size));
  const Value found = overwrite(full(builder, {dtype, {size}}, -1), {0}, {row},
                                builder.iota(dtype, present.dims(), 0));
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
  mask = broadcast_to(mask, self.dims());
  const DType dtype = position_type(std::max(self.elements(), source.elements()));
  const Value taken = reshape(scan(Prim::kAdd, convert(flatten(mask), dtype), 0), self.dims());
  call.check(taken > call.builder.integer(dtype, source.elements()), ErrorKind::kRuntime,
             "Number of elements of source < number of ones in mask");
  return select(mask, gather(flatten(source), {0}, {taken - 1}), self);
}

TORUS_LOWERINGS(ops) {
  ops.add("masked_scatter_", masked_scatter);
  ops.add("embedding", embedding).complex();
  ops.add("embedding_dense_backward", embedding_backward);
  ops.add("index_select", index_select).complex();
  ops.add("index_add",
          [](Call& call, Value x, int64_t dim, Value index, Value source, Factor alpha) {
            return write_slices(call, x, dim, index, alpha.times(source), scatter_add);
          });
  ops.add("index_copy", [](Call& call, Value x, int64_t dim, Value index, Value source) {
    return write_slices(call, x, dim, index, source, overwrite);
  });
  ops.add("index_fill_.int_Scalar index_fill_.int_Tensor", index_fill);

  ops.add("gather", gather_elements).complex();
  ops.add("scatter.src", [](Call& call, Value x, int64_t dim, Value index, Value source) {
    return write_elements(call, x, dim, index, source, overwrite);
  });
  ops.add("scatter.value", [](Call& call, Value x, int64_t dim, Value index, Value filler) {
    const Value source = broadcast_to(convert_checked(filler, x.dtype()), index.dims());
    return write_elements(call, x, dim, index, source, overwrite);
  });
  ops.add("scatter_add", [](Call& call, Value x, int64_t dim, Value index, Value source) {
    return write_elements(call, x, dim, index, source, scatter_add);
  });

  ops.add("index.Tensor", index).complex().wrapped();
  ops.add("_index_put_impl_", index_put).complex().wrapped();
  ops.add("nonzero_static", nonzero_static).complex();
}

}  // namespace
}  // namespace torus::ops
