// Reductions and running reductions.

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

Value shaped(Value reduced, Value x, const Dims& axes, bool keepdim) {
  return keepdim ? keep_axes(reduced, x, axes) : reduced;
}

void require_elements(Value x, const Dims& axes) {
  require(product(pick(x.dims(), axes)) > 0, "there is nothing to reduce");
}

/// Applies `reduction` in `dtype`, or in int64 to integers; narrow floats accumulate in float32.
template <class Reduction>
Value accumulated(Value x, optional<DType> dtype, const Reduction& reduction) {
  const DType result = dtype.value_or(is_inexact(x.dtype()) ? x.dtype() : DType::kI64);
  return convert(reduction(convert(convert(x, result), compute_type(result))), result);
}

Value total(Prim combine, Value x, const optional<Dims>& dims, bool keepdim,
            optional<DType> dtype) {
  const Dims axes = axes_of(x, dims);
  return shaped(accumulated(x, dtype, [&](Value wide) { return reduce(combine, wide, axes); }), x,
                axes, keepdim);
}

Value average(Value x, const optional<Dims>& dims, bool keepdim, optional<DType> dtype) {
  const DType result = dtype.value_or(x.dtype());
  require(is_inexact(result), "the mean needs a floating-point dtype");
  const Dims axes = axes_of(x, dims);
  return shaped(convert(mean(convert(x, compute_type(result)), axes), result), x, axes, keepdim);
}

auto running(Prim combine) {
  return [combine](Value x, int64_t dim, optional<DType> dtype) {
    const int64_t axis = axis_of(x, dim);
    return accumulated(x, dtype, [&](Value wide) {
      return reshape(scan(combine, at_least_1d(wide), axis), x.dims());
    });
  };
}

Value extreme(Prim combine, Value x, const optional<Dims>& dims, bool keepdim) {
  const Dims axes = axes_of(x, dims);
  require_elements(x, axes);
  return shaped(reduce(combine, x, axes), x, axes, keepdim);
}

Values extreme_and_position(bool largest, Value x, int64_t dim, bool keepdim) {
  Builder& builder = x.builder();
  const Dims axes = axes_of(x, Dims{dim});
  if (axes.empty()) return {x, builder.integer(DType::kI64, 0)};
  require_elements(x, axes);
  const DType dtype = position_type(x.dim(axes[0]));
  const Values found = reduce(
      {x, builder.iota(dtype, x.dims(), axes[0])},
      {largest ? lowest(builder, x.dtype()) : highest(builder, x.dtype()), highest(builder, dtype)},
      axes, [&](const Values& pairs) { return better_of(pairs, largest); });
  return {shaped(found[0], x, axes, keepdim),
          shaped(convert(found[1], DType::kI64), x, axes, keepdim)};
}

auto position_of_extreme(bool largest) {
  return [largest](Value x, optional<int64_t> dim, bool keepdim) {
    require(x.dtype() != DType::kBool, "booleans have no argmax or argmin");
    if (dim) return extreme_and_position(largest, x, *dim, keepdim)[1];
    return shaped(extreme_and_position(largest, flatten(x), 0, false)[1], x, all_axes(x), keepdim);
  };
}

/// `any` and `all`, for which an empty list of dimensions means none.
Value truth(Prim combine, Value x, const optional<Dims>& dims, bool keepdim) {
  const Dims axes = dims && dims->empty() ? Dims{} : axes_of(x, dims);
  const Value result = shaped(reduce(combine, convert(x, DType::kBool), axes), x, axes, keepdim);
  return x.dtype() == DType::kU8 ? convert(result, DType::kU8) : result;
}

/// The variance, or with `root` the standard deviation, and the mean.
Values spread(bool root, Value x, const optional<Dims>& dims, optional<double> correction,
              bool keepdim) {
  const Dims axes = axes_of(x, dims);
  const Value wide = widen(x);
  const Value center = mean(wide, axes);
  const Value deviation = wide - keep_axes(center, x, axes);
  const Value freedom = max(extent(x, axes, wide.dtype()) - correction.value_or(1), 0);
  const Value variance = sum(deviation * deviation, axes) / freedom;
  return {shaped(convert(root ? sqrt(variance) : variance, x.dtype()), x, axes, keepdim),
          shaped(convert(center, x.dtype()), x, axes, keepdim)};
}

Value vector_norm(Value x, double order, const optional<Dims>& dims, bool keepdim,
                  optional<DType> dtype) {
  const DType result = dtype.value_or(x.dtype());
  require(is_float(x.dtype()) && (result == x.dtype() || size_of(result) > size_of(x.dtype())),
          "the dtype must hold the input's values");
  const Dims axes = axes_of(x, dims);
  if (order < 0 || order == kInfinity) supported_if(x.elements() > 0);
  const Value size = abs(widen(convert(x, result)));
  const auto norm = [&] {
    if (order == 0) return sum(convert(ne(size, 0), size.dtype()), axes);
    if (order == 1 || product(pick(x.dims(), axes)) == 1) return sum(size, axes);
    if (order == 2) return sqrt(sum(size * size, axes));
    if (order == kInfinity) return reduce(Prim::kMaximum, size, axes);
    if (order == -kInfinity) return reduce(Prim::kMinimum, size, axes);
    return pow(sum(pow(size, order), axes), 1 / order);
  };
  return shaped(convert(norm(), result), x, axes, keepdim);
}

void add_extremes(Registry& ops, const std::string& name, Prim combine) {
  const bool largest = combine == Prim::kMaximum;
  ops.add(name, [=](Value x) { return extreme(combine, x, {}, false); });
  ops.add("a" + name, [=](Value x, const Dims& dims, bool keepdim) {
    return extreme(combine, x, dims, keepdim);
  });
  ops.add(name + ".dim", [=](Value x, int64_t dim, bool keepdim) {
    return extreme_and_position(largest, x, dim, keepdim);
  });
  ops.add("arg" + name, position_of_extreme(largest));
}

void add_truths(Registry& ops, const std::string& name, Prim combine) {
  ops.add(name, [=](Value x) { return truth(combine, x, {}, false); }).complex();
  ops.add(name + ".dim",
          [=](Value x, int64_t dim, bool keepdim) { return truth(combine, x, Dims{dim}, keepdim); })
      .complex();
  ops.add(name + ".dims", [=](Value x, const optional<Dims>& dims,
                              bool keepdim) { return truth(combine, x, dims, keepdim); })
      .complex();
}

void add_spreads(Registry& ops, const std::string& name, bool root) {
  ops.add(name + ".correction",
          [=](Value x, const optional<Dims>& dims, optional<double> correction, bool keepdim) {
            return spread(root, x, dims, correction, keepdim)[0];
          })
      .casting_out();
  ops.add(name + "_mean.correction",
          [=](Value x, const optional<Dims>& dims, optional<double> correction, bool keepdim) {
            return spread(root, x, dims, correction, keepdim);
          });
}

TORUS_LOWERINGS(ops) {
  ops.add("sum.dim_IntList",
          [](Value x, const optional<Dims>& dims, bool keepdim, optional<DType> dtype) {
            return total(Prim::kAdd, x, dims, keepdim, dtype);
          })
      .complex()
      .typed_by_out();
  ops.add("prod", [](Value x, optional<DType> dtype) {
    return total(Prim::kMultiply, x, {}, false, dtype);
  });
  ops.add("prod.dim_int",
          [](Value x, int64_t dim, bool keepdim, optional<DType> dtype) {
            return total(Prim::kMultiply, x, Dims{dim}, keepdim, dtype);
          })
      .typed_by_out();
  ops.add("mean.dim", average).complex().typed_by_out();
  ops.add("count_nonzero.dim_IntList",
          [](Value x, const Dims& dims) { return total(Prim::kAdd, ne(x, 0), dims, false, {}); })
      .complex();
  ops.add("cumsum", running(Prim::kAdd)).typed_by_out();
  ops.add("cumprod", running(Prim::kMultiply)).typed_by_out();
  ops.add("linalg_vector_norm", vector_norm);
  ops.add("aminmax", [](Value x, optional<int64_t> dim, bool keepdim) {
    const Dims dims = dim ? Dims{*dim} : Dims{};
    return Values{extreme(Prim::kMinimum, x, dims, keepdim),
                  extreme(Prim::kMaximum, x, dims, keepdim)};
  });

  add_extremes(ops, "max", Prim::kMaximum);
  add_extremes(ops, "min", Prim::kMinimum);
  add_truths(ops, "any", Prim::kOr);
  add_truths(ops, "all", Prim::kAnd);
  add_spreads(ops, "var", false);
  add_spreads(ops, "std", true);
}

}  // namespace
}  // namespace torus::ops
