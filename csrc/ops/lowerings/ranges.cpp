// Tensors that count: ranges, even spacings and the indices of triangles.

#include <algorithm>
#include <cmath>

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

Value arange(Call& call, Number start, Number end, Number step, optional<DType> requested) {
  const bool integral = start.integral && end.integral && step.integral;
  const DType dtype = requested.value_or(integral ? DType::kI64 : call.default_float);
  require(std::isfinite(start.real) && std::isfinite(end.real) && std::isfinite(step.real) &&
              step.real != 0 && (step.real > 0 ? end.real >= start.real : end.real <= start.real),
          "the bounds do not agree with the step");
  // How fractions are counted in int64 depends on the version of PyTorch.
  const auto is_whole = [](Number x) { return x.real == std::trunc(x.real); };
  supported_if(dtype != DType::kI64 || (is_whole(start) && is_whole(end) && is_whole(step)));
  require(dtype != DType::kBool && std::abs((end.real - start.real) / step.real) < 0x1p62,
          "bad range");
  Builder& builder = call.builder;

  const int64_t count =
      integral ? (end.integer - start.integer + step.integer - (step.integer > 0 ? 1 : -1)) /
                     step.integer
               : static_cast<int64_t>(std::ceil((end.real - start.real) / step.real));
  if (integral || is_integer(dtype)) {
    const auto truncated = [](Number x) {
      return x.integral ? x.integer : static_cast<int64_t>(x.real);
    };
    const bool small =
        std::max({std::abs(start.real), std::abs(end.real), std::abs(step.real)}) < 0x1p30;
    const DType wide = small ? DType::kI32 : DType::kI64;
    return convert(builder.iota(wide, {count}, 0) * builder.integer(wide, truncated(step)) +
                       builder.integer(wide, truncated(start)),
                   dtype);
  }
  const Value i = builder.iota(compute_type(real_type(dtype)), {count}, 0);
  if (i.dtype() == DType::kF64) return convert(start.real + i * step.real, dtype);
  // The CPU computes in double. Splitting both numbers keeps that accuracy where they cancel.
  const auto coarse = [](double x) {
    int exponent = 0;
    return std::ldexp(std::trunc(std::ldexp(std::frexp(x, &exponent), 8)), exponent - 8);
  };
  const double first = coarse(start.real);
  const double stride = coarse(step.real);
  return convert((first + i * stride) + ((start.real - first) + i * (step.real - stride)), dtype);
}

/// Each half counts from its own end, so that both ends are exact.
Value evenly_spaced(Value start, Value end, int64_t steps, DType dtype) {
  require(steps >= 0, "the number of steps must not be negative");
  start = convert(start, dtype);
  if (steps <= 1) return broadcast_to(start, {steps});
  end = convert(end, dtype);
  const Value i = start.builder().iota(position_type(steps), {steps}, 0);
  const auto last = static_cast<double>(steps - 1);
  const Value step = (end - start) / last;
  return select(i < std::floor((last + 1) / 2), start + step * convert(i, dtype),
                end - step * convert(last - i, dtype));
}

DType spaced_dtype(Call& call, Value start, Value end, optional<DType> dtype) {
  const bool complex_ends = is_complex(start.dtype()) || is_complex(end.dtype());
  require(dtype != DType::kBool && (!complex_ends || !dtype || is_complex(*dtype)), "bad dtype");
  const DType as_complex = call.default_float == DType::kF64 ? DType::kC128 : DType::kC64;
  return dtype.value_or(complex_ends ? as_complex : call.default_float);
}

Value linspace(Call& call, Value start, Value end, int64_t steps, optional<DType> requested) {
  const DType dtype = spaced_dtype(call, start, end, requested);
  // The CPU truncates a float64, and no other arithmetic would round the same way.
  supported_if(is_inexact(dtype));
  return convert(evenly_spaced(start, end, steps, compute_type(dtype)), dtype);
}

Value logspace(Call& call, Value start, Value end, int64_t steps, Value base,
               optional<DType> requested) {
  const DType dtype = spaced_dtype(call, start, end, requested);
  supported_if(is_inexact(dtype));
  const DType wide = compute_type(dtype);
  return convert(pow(convert(base, wide), evenly_spaced(start, end, steps, wide)), dtype);
}

/// Each element finds its row from the rows' running counts.
auto triangle_indices(bool upper) {
  return [upper](Call& call, int64_t rows, int64_t columns, int64_t offset, optional<DType> dtype) {
    require(rows >= 0 && columns >= 0, "the sizes must not be negative");
    offset = std::clamp(offset, -rows, columns);
    std::vector<double> starts;
    std::vector<double> shifts;
    int64_t total = 0;
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t edge = std::clamp<int64_t>(row + offset + (upper ? 0 : 1), 0, columns);
      starts.push_back(static_cast<double>(total));
      shifts.push_back(static_cast<double>((upper ? edge : 0) - total));
      total += upper ? columns - edge : edge;
    }
    Builder& builder = call.builder;
    const DType position = position_type(total);
    const Value begun = sum_into(full(builder, {position, {rows}}, 1), 0,
                                 builder.table({position, {rows}}, starts), total);
    const Value row = scan(Prim::kAdd, begun, 0) - 1;
    const Value column =
        positions_in(row, 0) + take(builder.table({position, {rows}}, shifts), 0, row);
    return convert(concatenate({unsqueeze(row, 0), unsqueeze(column, 0)}, 0),
                   dtype.value_or(DType::kI64));
  };
}

TORUS_LOWERINGS(ops) {
  ops.add("arange.start_step", arange).complex().typed_by_out();
  ops.add("linspace", linspace).complex().typed_by_out();
  ops.add("logspace", logspace).complex().typed_by_out();
  ops.add("tril_indices", triangle_indices(false));
  ops.add("triu_indices", triangle_indices(true));
}

}  // namespace
}  // namespace torus::ops
