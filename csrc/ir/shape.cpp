#include "ir/shape.h"

#include <algorithm>

#include "ir/masks.h"
#include "ir/math.h"

namespace torus::ir {
namespace {

int64_t length(const Dims& dims) { return static_cast<int64_t>(dims.size()); }

}  // namespace

Value stack_indices(const Values& indices) {
  Values columns;
  for (const Value& index : indices) {
    require(index.dims() == indices[0].dims(), "indices differ in shape");
    columns.push_back(reshape(index, joined(index.dims(), {1})));
  }
  return concatenate(columns, indices[0].rank());
}

Dims axes_between(int64_t first, int64_t last) {
  Dims axes;
  for (int64_t axis = first; axis < last; ++axis) axes.push_back(axis);
  return axes;
}

Dims other_axes(int64_t rank, const Dims& axes) {
  Dims others = axes_between(0, rank);
  std::erase_if(others, [&](int64_t axis) { return std::ranges::count(axes, axis) > 0; });
  return others;
}

Dims pick(const Dims& values, const Dims& positions) {
  Dims picked;
  for (const int64_t position : positions) {
    require(position >= 0 && position < length(values), "no dimension ", position, " in ", values);
    picked.push_back(values[position]);
  }
  return picked;
}

Dims joined(Dims first, const Dims& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Dims inverse(const Dims& permutation) {
  Dims result(permutation.size());
  for (int64_t i = 0; i < length(permutation); ++i) result[permutation[i]] = i;
  return result;
}

Dims broadcast_dims(const Dims& a, const Dims& b) {
  Dims result = a.size() >= b.size() ? a : b;
  const Dims& shorter = a.size() >= b.size() ? b : a;
  for (size_t i = 0; i < shorter.size(); ++i) {
    int64_t& size = result[result.size() - shorter.size() + i];
    require(size == shorter[i] || size == 1 || shorter[i] == 1, "shapes ", a, " and ", b,
            " do not broadcast");
    if (size == 1) size = shorter[i];
  }
  return result;
}

Value reshape(Value x, const Dims& dims) {
  require(product(dims) == x.elements(), "cannot reshape ", x.dims(), " to ", dims);
  if (x.node().prim == Prim::kReshape) x = x.operand(0);
  if (x.dims() == dims) return x;
  if (x.node().prim == Prim::kBroadcast && x.operand(0).rank() == 0) {
    return broadcast_to(x.operand(0), dims);
  }
  return x.builder().add(Prim::kReshape, {x.dtype(), dims}, {x});
}

Value unsqueeze(Value x, int64_t axis) {
  Dims dims = x.dims();
  dims.insert(dims.begin() + axis, 1);
  return reshape(x, dims);
}

Value squeeze(Value x, int64_t axis) {
  return reshape(x, pick(x.dims(), other_axes(x.rank(), {axis})));
}

Value move_axis(Value x, int64_t from, int64_t to) {
  Dims order = other_axes(x.rank(), {from});
  order.insert(order.begin() + to, from);
  return transpose(x, order);
}

Value transpose(Value x, const Dims& permutation) {
  require(length(permutation) == x.rank(), "cannot permute ", x.dims(), " by ", permutation);
  const Dims dims = pick(x.dims(), permutation);
  Dims moved = permutation;
  std::erase_if(moved, [&](int64_t axis) { return x.dim(axis) == 1; });
  const bool uniform = x.node().prim == Prim::kBroadcast && x.operand(0).rank() == 0;
  if (uniform || std::ranges::is_sorted(moved)) return reshape(x, dims);

  const std::string undo = "permutation = " + array_attribute(inverse(permutation));
  if (x.node().prim == Prim::kTranspose && x.node().attributes == undo) return x.operand(0);
  return x.builder().add(Prim::kTranspose, {x.dtype(), dims}, {x},
                         "permutation = " + array_attribute(permutation), {permutation});
}

Value broadcast(Value x, const Dims& dims, const Dims& axes) {
  const Dims targets = pick(dims, axes);
  require(length(axes) == x.rank() && broadcast_dims(x.dims(), targets) == targets,
          "cannot broadcast ", x.dims(), " to ", dims);
  if (x.rank() > 0 && x.elements() == product(dims) && std::ranges::is_sorted(axes) &&
      x.dims() == targets) {
    return reshape(x, dims);
  }
  if (dims.empty()) return x;
  return x.builder().add(Prim::kBroadcast, {x.dtype(), dims}, {x},
                         "broadcast_dimensions = " + array_attribute(axes), {axes});
}

Value broadcast_to(Value x, const Dims& dims) {
  return broadcast(x, dims, axes_between(length(dims) - x.rank(), length(dims)));
}

Value full(Builder& builder, const Type& type, double number) {
  return broadcast_to(builder.constant(type.dtype, number), type.dims);
}

Value reverse(Value x, const Dims& axes) {
  if (axes.empty()) return x;
  return x.builder().add(Prim::kReverse, x.type(), {x}, "dimensions = " + array_attribute(axes),
                         {axes});
}

Value concatenate(const Values& parts, int64_t axis) {
  require(!parts.empty(), "nothing to concatenate");
  Type type = parts[0].type();
  int64_t total = 0;
  for (const Value& part : parts) {
    require(part.rank() == parts[0].rank(), "cannot concatenate tensors of different ranks");
    total += part.dim(axis);
    type.dims[axis] = part.dim(axis);
    require(part.type() == type, "cannot concatenate ", parts[0].type(), " and ", part.type());
  }
  if (parts.size() == 1) return parts[0];
  type.dims[axis] = total;
  return parts[0].builder().add(Prim::kConcatenate, type, parts,
                                str("dimension = ", axis, " : i64"), {{axis}});
}

Value slice(Value x, const Dims& starts, const Dims& sizes, const Dims& steps) {
  Dims limits;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    limits.push_back(starts[axis] + (sizes[axis] == 0 ? 0 : (sizes[axis] - 1) * steps[axis] + 1));
    require(starts[axis] >= 0 && limits.back() <= x.dim(axis), "slice outside ", x.dims());
  }
  if (sizes == x.dims()) return x;
  return x.builder().add(Prim::kSlice, {x.dtype(), sizes}, {x},
                         str("start_indices = ", array_attribute(starts), ", limit_indices = ",
                             array_attribute(limits), ", strides = ", array_attribute(steps)),
                         {starts, steps});
}

Value narrow(Value x, int64_t axis, int64_t start, int64_t size) {
  require(axis >= 0 && axis < x.rank(), "no dimension ", axis, " in ", x.dims());
  Dims starts(x.rank(), 0);
  Dims sizes = x.dims();
  starts.at(axis) = start;
  sizes.at(axis) = size;
  return slice(x, starts, sizes, Dims(x.rank(), 1));
}

Value dynamic_slice(Value x, const Values& starts, const Dims& sizes) {
  Values operands{x};
  operands.insert(operands.end(), starts.begin(), starts.end());
  return x.builder().add(Prim::kDynamicSlice, {x.dtype(), sizes}, operands,
                         "slice_sizes = " + array_attribute(sizes));
}

Value update_slice(Value x, Value update, const Values& starts) {
  Values operands{x, update};
  operands.insert(operands.end(), starts.begin(), starts.end());
  return x.builder().add(Prim::kDynamicUpdateSlice, x.type(), operands);
}

Value slice_at(Value x, int64_t axis, Value position) {
  Values starts(x.rank(), like(position, 0));
  Dims sizes = x.dims();
  starts.at(axis) = position;
  sizes.at(axis) = 1;
  return dynamic_slice(x, starts, sizes);
}

Value update_at(Value x, int64_t axis, Value position, Value update) {
  Values starts(x.rank(), like(position, 0));
  starts.at(axis) = position;
  return update_slice(x, update, starts);
}

Value pad_axis(Value x, int64_t axis, int64_t low, int64_t high, double filler) {
  Dims before(x.rank(), 0);
  Dims after(x.rank(), 0);
  before.at(axis) = low;
  after.at(axis) = high;
  return pad(x, like(x, filler), before, after);
}

Value pad(Value x, Value filler, const Dims& low, const Dims& high, const Dims& between) {
  const Dims interior = between.empty() ? Dims(x.rank(), 0) : between;
  Dims dims = x.dims();
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    dims[axis] += low[axis] + high[axis] + std::max<int64_t>(dims[axis] - 1, 0) * interior[axis];
  }
  const Dims none(x.rank(), 0);
  if (dims == x.dims() && low == none && high == none) return x;
  return x.builder().add(Prim::kPad, {x.dtype(), dims}, {x, filler},
                         str("edge_padding_low = ", array_attribute(low),
                             ", edge_padding_high = ", array_attribute(high),
                             ", interior_padding = ", array_attribute(interior)),
                         {low, high, interior});
}

Value gather(Value x, const Dims& axes, const Values& indices) {
  const int64_t batch_rank = indices.at(0).rank();
  const Type type{x.dtype(), joined(indices[0].dims(), pick(x.dims(), other_axes(x.rank(), axes)))};
  if (type.elements() == 0 || x.elements() == 0) return full(x.builder(), type, 0);
  if (const auto axis = axis_for_mask(x, indices)) return gather_by_mask(x, *axis, indices[*axis]);
  Dims sizes = x.dims();
  for (const int64_t axis : axes) sizes[axis] = 1;
  return x.builder().add(
      Prim::kGather, type, {x, stack_indices(indices)},
      str("dimension_numbers = #stablehlo.gather<offset_dims = ",
          axes_between(batch_rank, length(type.dims)), ", collapsed_slice_dims = ", axes,
          ", start_index_map = ", axes, ", index_vector_dim = ", batch_rank,
          ">, slice_sizes = ", array_attribute(sizes)),
      {axes});
}

Value scatter(Value x, const Dims& axes, const Values& indices, Value updates,
              const std::function<Value(Value, Value)>& combine) {
  const int64_t batch_rank = indices.at(0).rank();
  const Type expected{x.dtype(),
                      joined(indices[0].dims(), pick(x.dims(), other_axes(x.rank(), axes)))};
  require(updates.type() == expected, "expected updates of ", expected, ", not ", updates.type());
  if (updates.elements() == 0 || x.elements() == 0) return x;
  if (const auto axis = axis_for_mask(x, indices)) {
    return scatter_by_mask(x, *axis, indices[*axis], updates, combine);
  }
  return x.builder().add(
      Prim::kScatter, {x.type()}, {x, stack_indices(indices), updates},
      str("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = ",
          axes_between(batch_rank, updates.rank()), ", inserted_window_dims = ", axes,
          ", scatter_dims_to_operand_dims = ", axes, ", index_vector_dim = ", batch_rank, ">"),
      Builder::region({x.dtype(), x.dtype()},
                      [&](const Values& pair) { return Values{combine(pair[0], pair[1])}; }),
      {axes})[0];
}

Value accumulate(Value old, Value next) { return old + next; }

Value take(Value x, int64_t axis, Value indices) {
  const Value slices = gather(x, {axis}, {indices});
  Dims order = axes_between(0, slices.rank());
  std::rotate(order.begin(), order.begin() + indices.rank(), order.begin() + indices.rank() + axis);
  return transpose(slices, order);
}

Value sum_into(Value slices, int64_t axis, Value indices, int64_t size) {
  const Dims moving = axes_between(axis, axis + indices.rank());
  const Dims others = other_axes(slices.rank(), moving);
  Dims dims = pick(slices.dims(), others);
  dims.insert(dims.begin() + axis, size);
  return scatter(full(slices.builder(), {slices.dtype(), dims}, 0), {axis}, {indices},
                 transpose(slices, joined(moving, others)), accumulate);
}

Values coordinates_along(int64_t axis, Value indices) {
  Values coordinates;
  for (int64_t i = 0; i < indices.rank(); ++i) {
    coordinates.push_back(i == axis ? indices
                                    : indices.builder().iota(indices.dtype(), indices.dims(), i));
  }
  return coordinates;
}

Value extent(Value x, const Dims& axes, DType dtype) {
  return x.builder().integer(dtype, product(pick(x.dims(), axes)));
}

}  // namespace torus::ir
