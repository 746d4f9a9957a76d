// Reading and writing at indices. Every index is checked on the device.

#include <algorithm>
#include <map>

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

Value index_along(Call& call, Value x, int64_t axis, Value index, bool from_end) {
  return checked_index(
      call, index, x.dim(axis), from_end,
      str("index {} is out of bounds for dimension ", axis, " with size ", x.dim(axis)));
}

/// Widens only the slices that are written. Those with one index add up in the place of the first.
Value add_to_few(Value x, const Dims& axes, Values indices, Value updates) {
  const int64_t count = indices[0].elements();
  Value same = full(x.builder(), {DType::kBool, {count, count}}, 1);
  for (Value& index : indices) {
    index = flatten(index);
    same = same & eq(unsqueeze(index, 1), index);
  }
  const Value places = x.builder().iota(DType::kI32, same.dims(), 1);
  const Value first =
      reduce(Prim::kMinimum, select(same, places, highest(x.builder(), DType::kI32)), {1});
  const Value old = widen(gather(x, axes, indices));
  const Value sums = scatter(old, {0}, {first}, reshape(widen(updates), old.dims()), accumulate);
  return scatter(x, axes, indices, convert(gather(sums, {0}, {first}), x.dtype()), replace);
}

/// Narrow floats add up in float32.
Value scatter_add(Value x, const Dims& axes, const Values& indices, Value updates) {
  require_same_dtype({x, updates});
  const DType wide = compute_type(x.dtype());
  constexpr int64_t kLargeTensor = 1 << 16;
  const int64_t count = indices.at(0).elements();
  const Dims expected = joined(indices[0].dims(), pick(x.dims(), other_axes(x.rank(), axes)));
  if (wide != x.dtype() && x.elements() >= kLargeTensor && updates.dims() == expected &&
      count > 0 && count <= x.elements() / count && updates.elements() < x.elements() / 4) {
    return add_to_few(x, axes, indices, updates);
  }
  return convert(scatter(convert(x, wide), axes, indices, convert(updates, wide), accumulate),
                 x.dtype());
}

/// The order of axes with `axis` first, which is how gathers and scatters see whole slices.
Dims axis_first(Value x, int64_t axis) { return joined({axis}, other_axes(x.rank(), {axis})); }

Value index_select(Call& call, Value self, int64_t dim, Value index) {
  const int64_t axis = axis_of(self, dim);
  const Value x = at_least_1d(self);
  require(index.rank() <= 1 && (self.rank() > 0 || index.elements() == 1),
          "the index must be a vector");
  const Value slices = take(x, axis, index_along(call, x, axis, flatten(index), false));
  return self.rank() == 0 ? reshape(slices, {}) : slices;
}

template <class Scatter>
Value write_slices(Call& call, Value self, int64_t dim, Value index, Value source,
                   const Scatter& write) {
  const int64_t axis = axis_of(self, dim);
  require(index.rank() <= 1 && at_least_1d(source).rank() == at_least_1d(self).rank(),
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
                           broadcast_to(convert(filler, x.dtype()), dims)),
                 self.dims());
}

/// The index of `gather` and `scatter`. Along an axis that it was expanded over, whole rows move.
struct ElementIndex {
  ElementIndex(Call& call, Value x, int64_t axis, Value given) {
    const Value index = at_least_1d(given);
    require(index.rank() == x.rank(), "the index must have the input's rank");
    Dims whole;
    Dims distinct = index.dims();
    for (const int64_t i : other_axes(x.rank(), {axis})) {
      require(index.dim(i) <= x.dim(i), "the index is larger than the input");
      if (index.dim(i) != x.dim(i) || !call.repeats_along(given, i)) continue;
      whole.push_back(i);
      distinct[i] = 1;
    }
    axes = other_axes(x.rank(), whole);
    order = joined(axes, whole);
    const Value lines =
        reshape(slice(index, Dims(x.rank(), 0), distinct, Dims(x.rank(), 1)), pick(distinct, axes));
    indices = coordinates_along(
        std::ranges::find(axes, axis) - axes.begin(),
        convert(index_along(call, x, axis, lines, false), position_type(x.elements())));
  }

  Dims axes;
  Values indices;
  Dims order;  // From the index's axes to a gather's.
};

Value gather_elements(Call& call, Value self, int64_t dim, Value index, bool /*sparse_grad*/) {
  const int64_t axis = axis_of(self, dim);
  if (index.elements() == 0) return full(call.builder, {self.dtype(), index.dims()}, 0);
  const Value x = at_least_1d(self);
  const ElementIndex where(call, x, axis, index);
  return reshape(transpose(gather(x, where.axes, where.indices), inverse(where.order)),
                 index.dims());
}

template <class Scatter>
Value write_elements(Call& call, Value self, int64_t dim, Value index, Value source,
                     const Scatter& write) {
  const int64_t axis = axis_of(self, dim);
  require_same_dtype({self, source});
  if (index.elements() == 0) return self;
  const Value x = at_least_1d(self);
  const ElementIndex where(call, x, axis, index);
  source = at_least_1d(source);
  require(source.rank() == x.rank(), "the source must have the index's rank");
  const Value updates =
      slice(source, Dims(x.rank(), 0), at_least_1d(index).dims(), Dims(x.rank(), 1));
  return reshape(write(x, where.axes, where.indices, transpose(updates, where.order)), self.dims());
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

/// A scatter that combines by the reduction of this name. Without `include_self`, an element that
/// is written to does not count itself.
auto reducing(const std::string& name, bool include_self) {
  static const std::map<std::string, Prim> kReductions{
      {"sum", Prim::kAdd},       {"add", Prim::kAdd},           {"mean", Prim::kAdd},
      {"prod", Prim::kMultiply}, {"multiply", Prim::kMultiply}, {"amax", Prim::kMaximum},
      {"max", Prim::kMaximum},   {"amin", Prim::kMinimum},      {"min", Prim::kMinimum}};
  require(kReductions.contains(name), "unknown reduction");
  return [combine = kReductions.at(name), is_mean = name == "mean", include_self](
             Value self, const Dims& axes, const Values& indices, Value updates) {
    require_same_dtype({self, updates});
    Builder& builder = self.builder();
    const Value x = convert(self, compute_type(self.dtype()));
    const Value hits = scatter_add(full(builder, {DType::kI32, x.dims()}, 0), axes, indices,
                                   full(builder, {DType::kI32, updates.dims()}, 1));
    const Value start = include_self ? x : select(hits > 0, identity_of(combine, x), x);
    const Value total = scatter(start, axes, indices, convert(updates, x.dtype()),
                                [&](Value a, Value b) { return binary(combine, a, b); });
    if (!is_mean) return convert(total, self.dtype());
    require(x.dtype() != DType::kBool, "booleans have no mean");
    const Value count = convert(include_self ? hits + 1 : max(hits, 1), x.dtype());
    if (is_inexact(x.dtype())) return convert(total / count, self.dtype());
    return total / count - convert(total % count < 0, x.dtype());
  };
}

Value flat_index(Call& call, Value x, Value index) {
  require(index.dtype() == DType::kI64 && (x.elements() > 0 || index.elements() == 0), "bad index");
  return checked_index(
      call, index, x.elements(), true,
      str("out of range: tried to access index {} on a tensor of ", x.elements(), " elements."));
}

Value put(Call& call, Value x, Value index, Value source, bool add) {
  return reshape((add ? scatter_add : overwrite)(
                     flatten(x), {0}, {flatten(flat_index(call, x, index))}, flatten(source)),
                 x.dims());
}

Value filled_like(Value index, Value filler, DType dtype) {
  return broadcast_to(convert(filler, dtype), index.dims());
}

TORUS_LOWERINGS(ops) {
  const auto add = [&](std::string names, auto function) -> Lowering& {
    return ops.add(std::move(names), function).complex().exclusive();
  };
  add("index_select", index_select);
  add("index_add", [](Call& call, Value x, int64_t dim, Value index, Value source, Factor alpha) {
    return write_slices(call, x, dim, index, alpha.times(source), scatter_add);
  });
  add("index_copy", [](Call& call, Value x, int64_t dim, Value index, Value source) {
    return write_slices(call, x, dim, index, source, overwrite);
  });
  add("index_reduce", [](Call& call, Value x, int64_t dim, Value index, Value source,
                         const std::string& reduction, bool include_self) {
    return write_slices(call, x, dim, index, source, reducing(reduction, include_self));
  });
  ops.add("index_fill_.int_Scalar index_fill_.int_Tensor", index_fill).complex();

  add("gather", gather_elements);
  add("scatter.src", [](Call& call, Value x, int64_t dim, Value index, Value source) {
    return write_elements(call, x, dim, index, source, overwrite);
  });
  add("scatter.value", [](Call& call, Value x, int64_t dim, Value index, Value filler) {
    return write_elements(call, x, dim, index, filled_like(index, filler, x.dtype()), overwrite);
  });
  add("scatter_add", [](Call& call, Value x, int64_t dim, Value index, Value source) {
    return write_elements(call, x, dim, index, source, scatter_add);
  });
  add("scatter.reduce", [](Call& call, Value x, int64_t dim, Value index, Value source,
                           const std::string& reduction) {
    return write_elements(call, x, dim, index, source, reducing(reduction, true));
  });
  add("scatter.value_reduce", [](Call& call, Value x, int64_t dim, Value index, Value filler,
                                 const std::string& reduction) {
    return write_elements(call, x, dim, index, filled_like(index, filler, x.dtype()),
                          reducing(reduction, true));
  });
  add("scatter_reduce.two", [](Call& call, Value x, int64_t dim, Value index, Value source,
                               const std::string& reduction, bool include_self) {
    return write_elements(call, x, dim, index, source, reducing(reduction, include_self));
  });

  add("take", [](Call& call, Value x, Value index) {
    return take(flatten(x), 0, flat_index(call, x, index));
  });
  add("put_", put);
  ops.add("index.Tensor", index).complex().wrapped();
  ops.add("_index_put_impl_", index_put).complex().wrapped();
}

}  // namespace
}  // namespace torus::ops
